#include "mezzo/ops/shape/broadcast.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/shape/shape.h"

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
    total = summed(total, smaller, groups);
  }
  return total.alias(shape);
}

Tensor recorded_sum_to_shape(const Tensor& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  return record_linear(
      "sum", x, [shape](const Tensor& each) { return sum_to_shape(each, shape); },
      [whole = x.shape()](const Tensor& each) { return expand(each, whole); });
}

Tensor unexpanded(const Tensor& x, std::optional<int> tiled, std::optional<int> interleaved) {
  const std::shared_ptr<const Origin> expansion = origin_of(x);
  if (!expansion || expansion->op != "expand") return x;
  const Shape& whole = expansion->shape;
  const Shape source = with_rank(expansion->inputs[0].shape(), whole.size());
  Shape compact(x.rank(), 1);
  size_t next = 0;
  for (int axis = 0; axis < x.rank(); ++axis) {
    int64_t size = 1;
    for (; size < x.size(axis); size *= whole[next++]) {
      const bool is_out_of_order = source[next] > 1 ? compact[axis] < size && axis != tiled
                                                    : whole[next] > 1 && compact[axis] > 1 && axis != interleaved;
      if (is_out_of_order) return x;
      compact[axis] *= source[next];
    }
    if (size != x.size(axis)) return x;
  }
  return reshape(expansion->inputs[0], compact);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  if (is_graph_read()) return as_node({"expand", {x}}, [&] { return expand(x, shape); });
  if (shape == x.shape()) return x;
  require(broadcast_shape(x.shape(), shape) == shape, "expand: shape {} does not repeat into {}", x.shape(), shape);
  name_work("expand");
  return record("expand", OverflowCheck::kCarries,
                settled(broadcast(x, with_rank(x.shape(), shape.size()), shape), {x}), {x},
                [original = x.shape()](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  gradients.set(0, gradients.start_recording() ? recorded_sum_to_shape(dy, original)
                                                               : sum_to_shape(dy, original));
                });
}

}  // namespace mezzo
