#include "mezzo/ops/shape/broadcast.h"

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/reduce/kernels.h"
#include "mezzo/ops/shape/onnx_form.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/shape/strided.h"

namespace mezzo {
namespace {

Shape with_rank(Shape shape, size_t rank) {
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return shape;
}

}  // namespace

std::optional<Shape> broadcast_shape(const Shape& a, const Shape& b) {
  Shape shape = with_rank(a, std::max(a.size(), b.size()));
  const Shape other = with_rank(b, shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != other[axis] && shape[axis] != 1 && other[axis] != 1) return std::nullopt;
    if (shape[axis] == 1) shape[axis] = other[axis];
  }
  return shape;
}

Tensor sum_to_shape(const Tensor& x, const Shape& shape) {
  if (x.numel() == 0) return Tensor::zeros(shape, DType::kFloat32, x.device());
  const Shape wanted = with_rank(shape, x.rank());
  Tensor total = x;
  int64_t groups = 1;
  for (size_t axis = 0; axis < wanted.size(); groups *= wanted[axis++]) {
    if (total.shape()[axis] == wanted[axis]) continue;
    Shape smaller = total.shape();
    for (size_t next = axis; next < wanted.size() && wanted[next] == 1; ++next) smaller[next] = 1;
    const Tensor out = Tensor::empty(smaller, DType::kFloat32, x.device());
    dispatch(x.device(), [&](auto backend) { sum_rows(backend, total, out, 1, groups); });
    total = out;
  }
  return total.view(shape);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  if (is_tracing()) return traced(expand, onnx_form::expand, x, shape);
  if (shape == x.shape()) return x;
  require(broadcast_shape(x.shape(), shape) == shape, "expand: shape {} does not repeat into {}", x.shape(), shape);
  name_work("expand");
  const Shape own = with_rank(x.shape(), shape.size());
  Shape strides = strides_of(own);
  for (size_t axis = 0; axis < own.size(); ++axis) strides[axis] *= own[axis] == 1 ? 0 : 1;
  return record("expand", Sight::kCarries, gather_strided(shape, x, {strides}), {x},
                [original = x.shape()](Gradients& gradients) {
                  gradients.set(0, sum_to_shape(gradients.of_output(), original));
                });
}

}  // namespace mezzo
