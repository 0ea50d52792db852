// cast(), and those methods of Tensor that use the tape. Inside a kernel they are plain copies.

#include "mezzo/framework/amp/layer_sites.h"

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"

namespace mezzo {
namespace {

bool is_explicit_narrowing(const Tensor& x, DType dtype) {
  const Context& context = thread_context();
  const bool is_leaf = x.impl().node && x.impl().node->is_leaf();
  return dtype == DType::kFloat16 && is_floating(x.dtype()) && !is_leaf && !context.work.settled &&
         !context.in_kernel && !context.casts_for_op && context.sites != nullptr &&
         (is_learned(x) || context.model != nullptr);
}

DType type_of_explicit_cast() {
  Context& context = thread_context();
  Site& site = *(context.site = &context.sites->site_of(name_of(Op::kCast)));
  if (context.everything_in_fp32) return DType::kFloat32;
  const auto [asked, reason] = precision_by(context.policy, precision_of(Op::kCast));
  const DType dtype = storage_type(asked.value_or(Precision::kFp16));
  const bool is_promoted = site.promoted && dtype == DType::kFloat16;
  site.has_taken_fp16 = site.has_taken_fp16 || dtype == DType::kFloat16;
  site.reason = is_promoted ? SiteReason::kPromoted : reason;
  return site.input = site.output = is_promoted ? storage_type(*site.promoted) : dtype;
}

Tensor cast_as_asked(const Tensor& x, DType dtype) {
  const auto keeper = x.impl().storage->keeper.lock();
  const Tensor kept = keeper ? keeper->copy_as(x, dtype) : Tensor();
  Tensor result = node_of(x) ? fused(CastCall{x, dtype}) : kept;
  if (!result.defined()) result = converted_watching(x, dtype);
  if (is_recording(x) && x.impl().node->is_leaf()) {
    // A leaf widens its gradient as it adds it up, so no step back is needed.
    result.impl().node = x.impl().node;
    result.impl().provenance = {.learned = true};
    result.impl().provenance.include({thread_context().stamp, thread_context().stamp});
  } else {
    result = recorded_cast(x, dtype, result);
  }
  if (kept.defined()) result.impl().provenance.unchecked = true;  // nothing has looked whether the master fitted
  return result;
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  require(is_floating(dtype), "cast: {} is not a floating-point type", name_of(dtype));
  if (is_graph_read()) return as_node({"cast", {x}}, [&] { return cast(x, dtype); });
  const bool is_site = is_explicit_narrowing(x, dtype);
  if (is_site) dtype = type_of_explicit_cast();
  if (x.dtype() == dtype) return x;
  Tensor result = cast_as_asked(x, dtype);
  if (!is_learned(x) && dtype == DType::kFloat16 && is_floating(x.dtype()) && !thread_context().casts_for_op &&
      !thread_context().work.settled)
    result.impl().storage->narrowed_from = x;
  return result;
}

Tensor Tensor::to(DType target) const {
  if (thread_context().in_kernel || (target == dtype() && !is_floating(target))) return converted(*this, target);
  if (!is_floating(target) || !is_floating(dtype())) {
    if (is_graph_read()) return as_node({"cast", {*this}}, [&] { return to(target); });
    const NoGrad no_grad;
    return record("cast", converted(*this, target), {*this}, nullptr);
  }
  // A parameter's own low-precision copy is not for the caller to keep.
  if (impl_->storage->keeper.expired() && !(impl_->node && impl_->node->is_leaf())) return cast(*this, target);
  if (is_graph_read()) return as_node({"cast", {*this}}, [&] { return to(target); });
  return recorded_cast(*this, target);
}

Tensor Tensor::to(Device target) const {
  if (thread_context().in_kernel || !is_recording(*this)) return moved(*this, target);
  if (is_graph_read()) return as_node({"cast", {*this}}, [&] { return to(target); });
  return record("move", OverflowCheck::kCarries, moved(*this, target), {*this},
                [source = device(), target](Gradients& gradients) {
                  const auto move_to = [](Device device) {
                    return [device](const Tensor& x) { return moved(x, device); };
                  };
                  gradients.set_linear(0, move_to(source), move_to(target));
                });
}

Tensor Tensor::clone() const {
  if (thread_context().in_kernel || !is_recording(*this)) return copy_of(*this);
  return record("clone", OverflowCheck::kCarries, copy_of(*this), {*this},
                [](Gradients& gradients) { gradients.pass_on(0); });
}

Tensor Tensor::view(const Shape& sizes, int64_t offset) const {
  Tensor part = alias(sizes, offset);
  if (thread_context().in_kernel || !is_recording(*this)) return part;
  return record("view", OverflowCheck::kCarries, part, {*this}, [whole = shape(), sizes, offset](Gradients& gradients) {
    gradients.set_linear(
        0,
        [=](const Tensor& dy) {
          return place_slice({numel_of(whole)}, 0, offset, dy.alias({dy.numel()}), {}).first.alias(whole);
        },
        [=](const Tensor& x) { return x.alias(sizes, offset); });
  });
}

}  // namespace mezzo
