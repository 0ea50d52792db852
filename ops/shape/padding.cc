#include "mezzo/ops/shape/padding.h"
#include "mezzo/framework/autograd/autograd.h"

namespace mezzo {

Tensor resize_rows(const Tensor& x, RowWidths widths, const Shape& shape, DType dtype) {
  if (shape == x.shape()) return cast(x, dtype);
  const Tensor out = Tensor::empty(shape, dtype, x.device());
  dispatch(x.device(), [&](auto backend) { copy_rows(backend, x, out, widths); });
  return record("pad", out, {x}, [widths, original = x.shape(), original_type = x.dtype()](Gradients& gradients) {
    gradients.set(0, resize_rows(gradients.of_output(), {widths.to, widths.from}, original, original_type));
  });
}

}  // namespace mezzo
