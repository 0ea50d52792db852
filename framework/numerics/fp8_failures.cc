#include "mezzo/framework/numerics/fp8_failures.h"

#include <algorithm>

#include "mezzo/framework/module/model_state.h"

namespace mezzo {
namespace {

struct Fp8Failure {
  Site* site;
  Fp8Tensor tensor;
  Fp8Scale scale;
};

// In the order of the layers.
void add_fp8_failures(const ModelState& model, std::vector<Fp8Failure>& failures) {
  const std::vector<Fp8Scale> scales = model.fp8->read();
  for (const auto& layer : model.layers) {
    for (const Op op : kFp8Ops) {
      for (int64_t tensor = 0; tensor < kFp8TensorsPerSite; ++tensor) {
        const Fp8Scale& scale = scales[Fp8Scales::first_of(layer->place, op) + tensor];
        if (scale.failed_maximum > 0)
          failures.push_back({&layer->site_of(name_of(op)), static_cast<Fp8Tensor>(tensor), scale});
      }
    }
  }
}

std::vector<Fp8Failure> fp8_failures(const StepModels& models) {
  std::vector<Fp8Failure> failures;
  for (const auto& model : models.all) add_fp8_failures(*model, failures);
  return failures;
}

}  // namespace

std::optional<Blame> blame_fp8_scale(const StepModels& models) {
  const std::vector<Fp8Failure> failures = fp8_failures(models);
  if (failures.empty()) return std::nullopt;
  const auto forward =
      std::ranges::find_if(failures, [](const Fp8Failure& each) { return each.tensor != Fp8Tensor::kGradient; });
  const auto& [site, tensor, scale] = forward != failures.end() ? *forward : failures.back();
  return Blame{.cause = Cause::kFp8Scale,
               .layer = site->layer,
               .op = site->op,
               .pass = tensor == Fp8Tensor::kGradient ? Pass::kBackward : Pass::kForward,
               .magnitude = scale.failed_maximum,
               .site_op = site->op,
               .tensor = std::string(name_of(tensor)),
               .expected_magnitude = scale.maximum,
               .clipped_share = scale.failed_share,
               .model = models.name_of(models.owner_of(*site))};
}

std::vector<Promotion> promote_unsteady(const StepModels& models, int64_t step) {
  std::vector<Promotion> promoted;
  for (const auto& [site, tensor, scale] : fp8_failures(models)) {
    if (!scale.keeps_failing() || site->promoted) continue;
    const ModelState* model = models.owner_of(*site);
    model->promote(*site, Precision::kFp16, step);
    promoted.push_back({site->layer, site->op, Precision::kFp16, step,
                        model == models.all.front().get() ? "" : models.name_of(model)});
  }
  return promoted;
}

}  // namespace mezzo
