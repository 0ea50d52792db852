#include "mezzo/framework/amp/fp8_sites.h"

#include "mezzo/framework/runtime/work.h"

namespace mezzo {

Fp8Scales::Fp8Scales(int64_t layers, Device device)
    : scales(Tensor::zeros({layers * kPerLayer, sizeof(Fp8Scale) / sizeof(float)}, DType::kFloat32, device)),
      amaxes(Tensor::zeros({layers * kPerLayer, sizeof(Fp8Amax) / sizeof(float)}, DType::kFloat32, device)) {}

std::vector<Fp8Scale> Fp8Scales::read() const {
  std::vector<Fp8Scale> all(scales.size(0));
  scales.read_bytes(all.data());
  return all;
}

void note_fp8_choice(Site* site, std::string_view why_not) {
  if (site == nullptr || (site->fp8 == why_not.empty() && site->why_not_fp8 == why_not)) return;
  site->fp8 = why_not.empty();
  site->why_not_fp8 = why_not;
  note_kernel_choice({layer_and_op(site->layer, site->op), site->fp8 ? "fp8" : std::string(name_of(site->input)),
                      site->fp8 ? "E4M3, with gradients in E5M2" : site->why_not_fp8});
}

std::optional<Fp8Site> choose_fp8(Op op, std::string_view drawback, std::string_view obstacle) {
  const Context& context = thread_context();
  const auto [precision, reason] = precision_by(context.policy, precision_of(op));
  if (precision != Precision::kFp8 || context.everything_in_fp32) return std::nullopt;
  Site* site = context.work.settled ? nullptr : context.site;
  std::string_view why_not = obstacle;
  if (why_not.empty() && reason != SiteReason::kUser) why_not = drawback;
  if (site != nullptr && site->promoted) why_not = kWasPromoted;
  note_fp8_choice(site, why_not);
  if (!why_not.empty()) return std::nullopt;
  if (site == nullptr || !context.recording) return Fp8Site{site};
  context.sites->fp8->in_use = true;
  return Fp8Site{site, context.sites->fp8, Fp8Scales::first_of(context.sites->place, op)};
}

}  // namespace mezzo
