#include "mezzo/framework/numerics/blame.h"

#include <algorithm>
#include <ranges>

#include "mezzo/framework/numerics/anomaly_detector.h"
#include "mezzo/framework/numerics/promotion.h"

namespace mezzo {
namespace {

std::optional<Blame> find_bad_state(const std::vector<Slot>& slots, bool may_mask) {
  for (const Slot& slot : slots) {
    const Histogram histogram = histogram_of(without_fetching(slot.tensor));
    // A buffer may be a mask of -inf.
    if (histogram.nans > 0 ||
        (histogram.infinities > 0 && (!may_mask || std::ranges::max(slot.tensor.values()) > kLargestFp16)))
      return blame_state(Cause::kBadWeights, slot.name, histogram);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Blame> find_blame(StepModels& models, const BatchLoss& loss, float loss_scale) {
  const AnomalyDetector detector(models, loss, loss_scale, false);
  std::optional<Blame> blame = detector.blame;
  for (const auto& model : std::views::reverse(models.all)) {
    std::optional<Blame> of_state = find_bad_state(model->parameters, false);
    if (!of_state) of_state = find_bad_state(model->buffers, true);
    if (of_state) (blame = of_state)->model = models.name_of(model.get());
  }
  if (!blame) return std::nullopt;
  blame->loss_scale = loss_scale;
  if (blame->cause != Cause::kOverflow || blame->magnitude > 0) return blame;

  // FP32 shows how large the value really was. It has no place for a cast that only the lower precision needs.
  const AnomalyDetector reference(models, loss, loss_scale, true);
  const auto found = reference.seen.find(detector.place);
  if (found == reference.seen.end()) return blame;
  if (found->second.overflows) {
    blame->cause = Cause::kArithmetic;
    return blame;
  }
  blame->magnitude = found->second.largest;
  if (blame->pass != Pass::kForward || blame->magnitude > kLargestFp16 / 2) return blame;
  const Site* flusher = find_flusher(models, loss);
  if (flusher == nullptr || flusher == detector.site) return blame;
  return Blame{.cause = Cause::kUnderflow,
               .layer = flusher->layer,
               .op = flusher->op,
               .nan = blame->nan,
               .loss_scale = loss_scale,
               .site_op = flusher->op,
               .model = models.name_of(models.owner_of(*flusher))};
}

std::optional<Blame> find_blame(Module& model, const BatchLoss& loss, float loss_scale) {
  StepModels models = StepModels::of(model, "examining a batch");
  return find_blame(models, loss, loss_scale);
}

}  // namespace mezzo
