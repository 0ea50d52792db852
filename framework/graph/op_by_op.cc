#include "mezzo/framework/graph/op_by_op.h"

#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

void run_pointwise(const GraphNode& node, const Pointwise& op, const Tensor& out) {
  const std::vector<Tensor>& in = node.operands;
  const std::optional<MapWatch> watch = node.awaits_check ? op.watch : std::nullopt;
  dispatch(node.device, [&](auto backend) {
    if (!op.is_cast) return map_elements(backend, {op.rule, in[0], in[1], in[2], out, watch, op.key, op.drop});
    watch ? convert_watched(backend, in[0], out, watch->makes_mask) : convert(backend, in[0], out);
  });
}

Tensor concatenated(const GraphNode& node, const Concatenation& op) {
  int64_t covered = 0;
  for (const Tensor& part : node.operands) covered += part.numel();
  Tensor out = (covered == numel_of(node.shape) ? Tensor::empty : Tensor::zeros)(node.shape, node.dtype, node.device);
  const Shape strides = strides_of(node.shape);
  for (size_t i = 0; i < op.begins.size(); ++i) {
    const View part = view_of(node.operands[i]);
    copy_strided(part.shape, part.base, part.layout, out, {strides, op.begins[i] * strides[op.axis]});
  }
  return out;
}

Tensor result_of(const GraphNode& node) {
  if (const auto* view = node.as<Strided>()) return gather_strided(node.shape, node.operands[0], view->layout);
  if (const auto* parts = node.as<Concatenation>()) return concatenated(node, *parts);
  Tensor out = Tensor::empty(node.shape, node.dtype, node.device);
  run_pointwise(node, *node.as<Pointwise>(), out);
  node.awaits_check = false;
  return out;
}

}  // namespace

Tensor run_op_by_op(const Request& request) {
  for (const Tensor& root : request.roots()) {
    if (const auto node = light_node_of(root)) {
      for (const Tensor& operand : node->operands) {
        if (operand.defined()) materialize(operand);
      }
      if (light_node_of(root)) materialize_as(root, result_of(*node));
    }
  }
  for (size_t i = 0; i < request.targets.size(); ++i) copy_elements(request.targets[i], request.stored[i]);
  if (request.terms.empty()) return {};
  const Device device = request.terms[0].device();
  const int64_t width = request.width;
  Tensor all = Tensor::empty({request.groups, 1, std::ssize(request.terms), width}, DType::kFloat32, device);
  for (int64_t term = 0; term < all.size(2); ++term) {
    const Tensor own = all.size(2) == 1 ? all : Tensor::empty({request.groups, width}, DType::kFloat32, device);
    dispatch(device, [&](auto backend) { sum_rows(backend, request.terms[term], own, 1, request.groups); });
    if (all.size(2) > 1) copy_strided(own.shape(), own, {{width, 1}}, all, {{all.size(2) * width, 1}, term * width});
  }
  return all;
}

}  // namespace mezzo
