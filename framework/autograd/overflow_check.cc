#include "mezzo/framework/autograd/overflow_check.h"

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

void check(const Tensor& tensor) {
  if (fused(OverflowCheckCall{tensor})) return;
  if (tensor.numel() > 0) dispatch(tensor.device(), [&](auto backend) { check_finite(backend, tensor); });
}

}  // namespace

bool is_unchecked(const Tensor& tensor) { return tensor.defined() && tensor.impl().provenance.unchecked; }

bool is_learned(const Tensor& tensor) {
  return tensor.defined() && (tensor.impl().provenance.learned || tensor.impl().node != nullptr);
}

void check_if_unchecked(const Tensor& tensor) {
  if (tensor.defined() && std::exchange(tensor.impl().provenance.unchecked, false)) check(tensor);
}

Tensor watch_overflow(const Tensor& result) {
  check(result);
  if (!is_recording(result)) return result;
  // On the op's own entry, so that blame has one place for it.
  std::function<void(Gradients&)>& backward = result.impl().node->backward;
  if (backward) {
    backward = [own = std::move(backward)](Gradients& gradients) {
      check(gradients.of_output());
      own(gradients);
    };
  }
  return result;
}

void check_through_view(const Tensor& x) {
  if (is_unchecked(x)) check(view_of(x).base);
  x.impl().provenance.unchecked = false;
}

Tensor converted_watching(const Tensor& x, DType dtype) {
  if (dtype == x.dtype()) return x.detach();
  expect_reuse(x);  // an op that narrows its input is seldom its only reader
  const auto watch = is_half(dtype) ? std::optional(MapWatch{.makes_mask = !is_learned(x)}) : std::nullopt;
  if (is_floating(x.dtype()) || !watch || x.numel() == 0) return settled(pending_cast(x, dtype, watch), {x});
  return converted_watching(converted(x, DType::kFloat32), dtype);
}

Tensor recorded_cast(const Tensor& x, DType dtype, const Tensor& result) {
  return record("cast", OverflowCheck::kCarries, result.defined() ? result : converted_watching(x, dtype), {x},
                [](Gradients& gradients) { gradients.pass_on(0); });
}

}  // namespace mezzo
