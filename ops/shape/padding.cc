#include "mezzo/ops/shape/padding.h"
#include "mezzo/framework/autograd/overflow_check.h"

namespace mezzo {

Tensor resize_rows(const Tensor& x, RowWidths widths, const Shape& shape, DType dtype) {
  if (shape == x.shape()) return cast(x, dtype);
  const Scoped op(thread_context().work.op, std::string("pad"));
  const Tensor out = Tensor::empty(shape, dtype, x.device());
  dispatch(x.device(), [&](auto backend) { copy_rows(backend, x, out, widths); });
  const OverflowCheck check = dtype == x.dtype() ? OverflowCheck::kCarries : OverflowCheck::kSpreads;
  return record(
      "pad", check, out, {x}, [widths, original = x.shape(), original_type = x.dtype()](Gradients& gradients) {
        gradients.start_recording();
        gradients.set(0, resize_rows(gradients.of_output(), {widths.to, widths.from}, original, original_type));
      });
}

Tensor resize_matrices(const Tensor& x, int64_t rows, int64_t columns, DType dtype) {
  Shape shape = x.shape();
  shape.back() = columns;
  const Tensor wider = resize(x, shape, dtype);
  shape[shape.size() - 2] = rows;
  return resize_rows(wider, {x.size(-2) * columns, rows * columns}, shape, dtype);
}

}  // namespace mezzo
