#include "mezzo/framework/numerics/blame.h"

#include <algorithm>

#include "mezzo/framework/numerics/anomaly_detector.h"

namespace mezzo {
namespace {

std::optional<Blame> find_bad_state(const std::vector<NamedTensor>& tensors, bool may_mask) {
  for (const auto& [name, tensor] : tensors) {
    const Histogram histogram = histogram_of(tensor);
    // A buffer may be a mask of -inf.
    if (histogram.nans > 0 ||
        (histogram.infinities > 0 && (!may_mask || std::ranges::max(tensor.values()) > kLargestFp16)))
      return blame_state(Cause::kBadWeights, name, histogram);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Blame> find_blame(Module& model, const BatchLoss& loss, float loss_scale) {
  std::optional<Blame> blame = find_bad_state(model.parameters(), false);
  if (!blame) blame = find_bad_state(model.buffers(), true);
  std::optional<AnomalyDetector> detector;
  if (!blame) blame = detector.emplace(model, loss, loss_scale, false).blame;
  if (!blame) return std::nullopt;
  blame->loss_scale = loss_scale;
  if (blame->cause != Cause::kOverflow || blame->magnitude > 0) return blame;

  // FP32 shows how large the value really was. It has no place for a cast that only the lower precision needs.
  const AnomalyDetector reference(model, loss, loss_scale, true);
  if (const auto found = reference.seen.find(detector->place); found != reference.seen.end()) {
    if (found->second.overflows) {
      blame->cause = Cause::kArithmetic;
    } else {
      blame->magnitude = found->second.largest;
    }
  }
  return blame;
}

}  // namespace mezzo
