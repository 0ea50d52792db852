#include "mezzo/framework/numerics/promotion.h"

#include <nlohmann/json.hpp>

#include <cmath>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/numerics/anomaly_detector.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// BF16 has FP32's range, and keeps a GEMM on Tensor Cores. Any other op is bound by memory, and gets all the bits.
Precision wider_for(const Site& site, Device device) {
  const bool is_gemm = precision_of(parse_op(site.op)).input == TypeRule::kLow;
  const bool has_bf16 = !device.is_cuda() || describe_gpu(device).has_tensor_cores(Math::kBf16);
  return is_gemm && has_bf16 ? Precision::kBf16 : Precision::kFp32;
}

// One that has only left FP8 can widen again.
bool can_widen(const ModelState& model, const Site* site) {
  return site != nullptr && model.owns(*site) && site->promoted.value_or(Precision::kFp16) == Precision::kFp16;
}

std::vector<Promotion> listed(const std::vector<Site*>& sites) {
  std::vector<Promotion> promotions;
  promotions.reserve(sites.size());
  for (const Site* site : sites) promotions.push_back({site->layer, site->op, *site->promoted, site->promoted_at});
  return promotions;
}

// Takes its promotions back unless they are kept.
class Attempt {
 public:
  explicit Attempt(const ModelState& model) : model_(model) {}
  ~Attempt() {
    for (Site* site : sites) take_back(*site);
  }
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;

  void widen(Site& site, int64_t step) {
    earlier_.emplace(&site, site);
    model_.promote(site, wider_for(site, model_.device()), step);
  }
  void take_back(Site& site) const {
    if (const auto found = earlier_.find(&site); found != earlier_.end())
      model_.promote(site, found->second.promoted, found->second.promoted_at);
  }
  std::vector<Promotion> keep() { return listed(std::exchange(sites, {})); }

  std::vector<Site*> sites;

 private:
  const ModelState& model_;
  std::map<const Site*, Site> earlier_;
};

struct Verdict {
  std::optional<Cause> cause;
  Site* site = nullptr;
  double mean_loss = 0;
};

Verdict examine(Module& model, const std::vector<BatchLoss>& losses, float loss_scale) {
  Verdict verdict;
  for (const BatchLoss& loss : losses) {
    const AnomalyDetector detector(model, loss, loss_scale, false);
    if (detector.blame) return {detector.blame->cause, detector.site};
    verdict.mean_loss += detector.loss / static_cast<double>(losses.size());
  }
  return verdict;
}

// The gradients of an FP32 run that the model itself stores in FP16.
struct Fp16Gradients final : Observer {
  void on_forward(std::string_view, const std::vector<Tensor>&, const Tensor&) override {}
  void on_gradient(const Node& node, const Tensor& gradient, bool computed) override {
    if (node.site == nullptr || (computed && gradient.rank() < 2)) return;  // a vector's is summed in FP32
    if ((computed && node.op == node.site->op ? node.site->input : node.site->output) == DType::kFloat16)
      all.emplace_back(node.site, histogram_of(gradient));
  }

  std::vector<std::pair<Site*, Histogram>> all;
};

// The relative error that rounding to multiples of 2^-24 adds, after so many doublings. Tiny elements beside large ones
// do no harm, so it is by squares and not by count.
double flush_error(const Histogram& histogram, double doublings) {
  double lost = 0;
  double whole = 0;
  for (int bin = 0; bin < std::ssize(histogram.exponents); ++bin) {
    const double square = std::exp2(2 * (Histogram::kLowestExponent + bin + 0.5 + doublings));
    whole += static_cast<double>(histogram.exponents[bin]) * square;
    lost += static_cast<double>(histogram.exponents[bin]) * std::min(square, 0x1p-50);
  }
  return lost == 0 ? 0 : std::sqrt(lost / whole);
}

}  // namespace

std::vector<Promotion> promote_overflowing(Module& model, const std::vector<BatchLoss>& losses, float loss_scale,
                                           double loss_limit, int64_t step) {
  const ModelState& state = whole_state_of(model, "healing");
  Attempt attempt(state);
  // Each site that is widened hands the value on to the next that cannot hold it, until it is back in range.
  Verdict verdict = examine(model, losses, loss_scale);
  for (; verdict.cause == Cause::kOverflow && can_widen(state, verdict.site);
       verdict = examine(model, losses, loss_scale))
    attempt.widen(*attempt.sites.emplace_back(verdict.site), step);
  if (verdict.cause || verdict.mean_loss > loss_limit) return {};

  // In backward, a later promotion lies upstream, and can make an earlier one follow its wider input anyway.
  for (size_t i = 0; i + 1 < attempt.sites.size();) {
    Site& site = *attempt.sites[i];
    attempt.take_back(site);
    if (examine(model, losses, loss_scale).cause) {
      attempt.widen(site, step);
      ++i;
    } else {
      attempt.sites.erase(attempt.sites.begin() + static_cast<int64_t>(i));
    }
  }
  return attempt.keep();
}

std::vector<Promotion> promote_underflowing(Module& model, const BatchLoss& loss, float loss_scale, float cap,
                                            int64_t step) {
  constexpr double kHarmfulError = 0.25;
  const ModelState& state = whole_state_of(model, "healing");
  Fp16Gradients gradients;
  {
    const Trial trial(model, true);
    const Scoped<Observer*> observing(thread_context().observer, &gradients);
    scaled_backward(loss(), loss_scale);
  }
  double doublings = std::log2(cap / loss_scale);
  for (const auto& [site, histogram] : gradients.all)
    doublings = std::min(doublings, std::floor(histogram.headroom_bits()));
  Attempt attempt(state);
  for (const auto& [site, histogram] : gradients.all) {
    if (can_widen(state, site) && flush_error(histogram, std::max(doublings, 0.0)) > kHarmfulError)
      attempt.widen(*attempt.sites.emplace_back(site), step);
  }
  if (attempt.sites.empty()) return {};

  // An op that follows its inputs may be wide by now without a word.
  examine(model, {loss}, loss_scale);
  std::erase_if(attempt.sites, [&](Site* site) {
    const bool is_needless = site->reason != SiteReason::kPromoted;
    if (is_needless) attempt.take_back(*site);
    return is_needless;
  });
  return attempt.keep();
}

std::vector<Promotion> share_promotions(const Group& group, Module& model, const std::vector<Promotion>& own) {
  if (group.size() == 1) return own;
  using Fields = std::tuple<std::string, std::string, Precision, int64_t>;
  std::vector<Fields> fields;
  fields.reserve(own.size());
  for (const auto& [layer, op, precision, step] : own) fields.emplace_back(layer, op, precision, step);
  std::string packed;
  nlohmann::json::to_cbor(fields, packed);

  const ModelState& state = whole_state_of(model, "healing");
  std::vector<Site*> sites;
  for (const std::string& theirs : group.gather(packed)) {
    for (const auto& [layer, op, precision, step] : nlohmann::json::from_cbor(theirs).get<std::vector<Fields>>()) {
      LayerSites* of_layer = state.sites_of(layer);
      require(of_layer != nullptr, "ranks must train alike, but this one has no layer '{}'", layer);
      Site* site = &of_layer->site_of(op);
      if (std::ranges::count(sites, site) == 0) state.promote(*sites.emplace_back(site), precision, step);
    }
  }
  return listed(sites);
}

}  // namespace mezzo
