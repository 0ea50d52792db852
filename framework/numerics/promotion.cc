#include "mezzo/framework/numerics/promotion.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "mezzo/framework/numerics/anomaly_detector.h"
#include "mezzo/framework/numerics/gap.h"
#include "mezzo/framework/numerics/search.h"
#include "mezzo/framework/runtime/device/hardware.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

using Sites = std::vector<Site*>;

bool is_gemm(const Site& site) { return precision_of(parse_op(site.op)).input == TypeRule::kLow; }

// Widens sites, and takes that back unless it is kept.
class Attempt {
 public:
  Attempt(const StepModels& models, int64_t step) : models_(models), step_(step) {}
  ~Attempt() { widen_only({}); }
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  // One that has only left FP8 can widen again.
  bool can_widen(const Site* site) const {
    return site != nullptr && models_.owner_of(*site) != nullptr &&
           site->promoted.value_or(Precision::kFp16) == Precision::kFp16;
  }

  // All that have run in FP16 or FP8, the cheapest to widen first.
  Sites candidates() const {
    Sites sites;
    for (const auto& model : models_.all) {
      for (const auto& layer : model->layers) {
        for (auto& [op, site] : layer->sites) {
          if (site.has_taken_fp16 && can_widen(&site)) sites.push_back(&site);
        }
      }
    }
    std::ranges::stable_partition(sites, [](const Site* site) { return !is_gemm(*site); });
    return sites;
  }

  // BF16 has FP32's range, and keeps a GEMM on Tensor Cores. Any other op is bound by memory, and gets all the bits.
  void widen_only(const Sites& sites, bool all_to_fp32 = false) {
    for (const auto& [site, before] : std::exchange(widened_, {}))
      models_.owner_of(*site)->promote(*site, before.promoted, before.promoted_at);
    for (Site* site : sites) {
      const Device device = models_.owner_of(*site)->device();
      const bool has_bf16 = !device.is_cuda() || describe_gpu(device).has_tensor_cores(Math::kBf16);
      widened_.emplace_back(site, *site);
      set(*site, is_gemm(*site) && has_bf16 && !all_to_fp32 ? Precision::kBf16 : Precision::kFp32);
    }
  }

  void set(Site& site, Precision precision) const { models_.owner_of(site)->promote(site, precision, step_); }

  template <class Predicate>
  Sites fewest_of(const Sites& sites, Predicate holds, bool all_to_fp32 = false) {
    Sites needed = fewest(sites, [&](const Sites& some) { return widen_only(some, all_to_fp32), holds(); });
    widen_only(needed);
    return needed;
  }

  std::vector<Promotion> keep() {
    std::vector<Promotion> promotions;
    for (const auto& [site, before] : std::exchange(widened_, {})) {
      const ModelState* model = models_.owner_of(*site);
      promotions.push_back({site->layer, site->op, *site->promoted, step_,
                            model == models_.all.front().get() ? "" : models_.name_of(model)});
    }
    return promotions;
  }

 private:
  const StepModels& models_;
  int64_t step_;
  std::vector<std::pair<Site*, Site>> widened_;  // each, and what it was
};

struct Verdict {
  std::optional<Cause> cause;
  Site* site = nullptr;
  double mean_loss = 0;
};

Verdict examine(StepModels& models, const std::vector<BatchLoss>& losses, float loss_scale) {
  Verdict verdict;
  for (const BatchLoss& loss : losses) {
    const AnomalyDetector detector(models, loss, loss_scale, false);
    if (detector.blame) return {detector.blame->cause, detector.site};
    verdict.mean_loss += detector.loss / static_cast<double>(losses.size());
  }
  return verdict;
}

// The fewest sites that make the losses finite, if any do. It leaves none widened.
Sites needed_by_forward(Attempt& attempt, StepModels& models, const std::vector<BatchLoss>& losses) {
  std::vector<BatchLoss> forwards;
  forwards.reserve(losses.size());
  for (const BatchLoss& loss : losses) forwards.emplace_back([&] { return loss().detach(); });
  const auto is_finite = [&] { return !examine(models, forwards, 1).cause; };
  attempt.widen_only({});
  const Sites all = attempt.candidates();
  attempt.widen_only(all);
  const Sites needed = is_finite() ? attempt.fewest_of(all, is_finite) : Sites();
  attempt.widen_only({});
  is_finite();  // so that the sites tell their own types again
  return needed;
}

}  // namespace

std::vector<Promotion> promote_overflowing(StepModels& models, const std::vector<BatchLoss>& losses, float loss_scale,
                                           double loss_limit, int64_t step) {
  Attempt attempt(models, step);
  // Each site that is widened hands the value on to the next that cannot hold it, until it is back in range.
  Sites sites;
  Verdict verdict = examine(models, losses, loss_scale);
  for (; verdict.cause == Cause::kOverflow && attempt.can_widen(verdict.site);
       verdict = examine(models, losses, loss_scale)) {
    sites.push_back(verdict.site);
    attempt.widen_only(sites);
  }
  // Where that leads nowhere, some earlier site may have flushed the value to zero.
  Sites flushers;
  if (verdict.cause == Cause::kOverflow) {
    flushers = needed_by_forward(attempt, models, losses);
    sites = attempt.candidates();
    attempt.widen_only(sites);
    verdict = examine(models, losses, loss_scale);
  }
  if (verdict.cause || verdict.mean_loss > loss_limit) return {};
  std::erase_if(sites, [&](const Site* site) { return std::ranges::count(flushers, site) > 0; });
  const auto cures = [&](Sites some) {
    std::ranges::copy(flushers, std::back_inserter(some));
    return attempt.widen_only(some), !examine(models, losses, loss_scale).cause;
  };
  if (sites.size() + flushers.size() > 1) cures(fewest(sites, cures));
  return attempt.keep();
}

const Site* find_flusher(StepModels& models, const BatchLoss& loss) {
  Attempt attempt(models, 0);
  const Sites needed = needed_by_forward(attempt, models, {loss});
  return needed.empty() ? nullptr : needed.front();
}

std::optional<std::vector<Promotion>> promote_underflowing(StepModels& models, const BatchLoss& loss, float cap,
                                                           int64_t step) {
  float scale = std::min(cap, 256.0F);
  BatchReading own(models, loss, scale, false);
  if (!own.is_finite) own = {models, loss, scale = 1, false};
  if (!own.is_finite) return std::nullopt;
  Attempt attempt(models, step);
  const Sites candidates = attempt.candidates();
  std::vector<Promotion> none;
  if (candidates.empty()) return none;
  const BatchReading exact(models, loss, 1, true);
  if (!exact.is_finite || std::ranges::count(large_gaps(own, exact), true) == 0) return none;

  // A gradient that a larger scale would save is the scaler's business.
  scale = std::clamp<float>(scale * std::exp2(std::floor(own.headroom_bits) - 1), scale, std::max(cap, scale));
  own = {models, loss, scale, false};
  std::vector<bool> gaps = large_gaps(own, exact);
  if (!own.is_finite || std::ranges::count(gaps, true) == 0) return none;

  // A gradient that is nothing but rounding, such as a bias's before a norm, changes with the scale even in FP32.
  const BatchReading again(models, loss, 3, true);
  for (size_t i = 0; i < exact.gradients.size(); ++i) {
    if (!(relative_error(again.gradients[i], exact.gradients[i]) < 0.1)) gaps[exact.outputs.size() + i] = false;
  }
  const auto closes_gaps = [&] {
    // What is wider may also be larger.
    BatchReading wider(models, loss, scale, false);
    if (!wider.is_finite) wider = {models, loss, 1, false};
    return wider.is_finite &&
           std::ranges::equal(gaps, large_gaps(wider, exact), [](bool had, bool has) { return !had || !has; });
  };
  attempt.widen_only(candidates, true);
  if (std::ranges::count(gaps, true) == 0 || !closes_gaps()) return none;
  const Sites needed = attempt.fewest_of(candidates, closes_gaps, true);
  // If a GEMM needs more than BF16's range, the gap is of rounding.
  if (!closes_gaps()) return none;
  for (Site* site : needed) {
    if (site->why_not_fp8 != kWasPromoted) continue;
    const Precision wide = *site->promoted;
    attempt.set(*site, Precision::kFp16);
    if (!closes_gaps()) attempt.set(*site, wide);
  }
  return attempt.keep();
}

std::vector<Promotion> share_promotions(const Group& group, const StepModels& models,
                                        const std::vector<Promotion>& own) {
  if (group.size() == 1) return own;
  using Fields = std::tuple<std::string, std::string, Precision, int64_t, std::string>;
  std::vector<Fields> fields;
  fields.reserve(own.size());
  for (const auto& [layer, op, precision, step, model] : own) fields.emplace_back(layer, op, precision, step, model);
  std::string packed;
  nlohmann::json::to_cbor(fields, packed);
  std::vector<const Site*> sites;
  std::vector<Promotion> all;
  for (const std::string& theirs : group.gather(packed)) {
    for (const auto& [layer, op, precision, step, name] :
         nlohmann::json::from_cbor(theirs).get<std::vector<Fields>>()) {
      const auto model = name.empty() ? models.all.begin() : std::ranges::find(models.all, name, [&](const auto& each) {
        return models.name_of(each.get());
      });
      LayerSites* of_layer = model != models.all.end() ? (*model)->sites_of(layer) : nullptr;
      require(of_layer != nullptr, "ranks must train alike, but this one has no layer '{}'", layer);
      Site& site = of_layer->site_of(op);
      if (std::ranges::count(sites, &site) > 0) continue;
      sites.push_back(&site);
      (*model)->promote(site, precision, step);
      all.push_back({layer, op, precision, step, name});
    }
  }
  return all;
}

}  // namespace mezzo
