#include "mezzo/framework/runtime/util/require.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/kernels.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// Along the last axis.
Tensor argsort(const Tensor& x, bool descending) {
  if (is_graph_read())
    return as_node({"argsort", {x}, {{"largest", int64_t{descending}}}}, [&] { return argsort(x, descending); });
  name_work("sort");
  Tensor order = Tensor::zeros(x.shape(), DType::kInt64, x.device());
  Tensor next = empty_like(order);
  for (int64_t run = 1; run < x.size(-1); run *= 2, std::swap(order, next))
    run_pass(x.device(), [&] {
      return MergePass{AnyElements(x),        x.size(-1),           run,      descending,
                       order.data<int64_t>(), next.data<int64_t>(), x.numel()};
    });
  const NoGrad no_grad;
  return record("sort", order, {x}, nullptr);
}

}  // namespace

Sorted topk(const Tensor& x, int64_t count, int axis, bool largest) {
  axis = axis_of("topk", x, axis);
  require(count >= 0 && count <= x.size(axis), "topk: axis {} of shape {} has no {} elements", axis, x.shape(), count);
  const auto turned = [&](const Tensor& each) { return axis == x.rank() - 1 ? each : transpose(each, axis, -1); };
  const Tensor indices = turned(slice(argsort(turned(x), largest), -1, 0, count));
  return {gather(x, axis, indices), indices};
}

Sorted sort(const Tensor& x, int axis, bool descending) {
  return topk(x, x.size(axis_of("sort", x, axis)), axis, descending);
}

}  // namespace mezzo
