#include <algorithm>
#include <numeric>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/train/evaluate.h"
#include "mezzo/models/language_model.h"

namespace mezzo {
namespace {

// Empty after an overflow.
std::vector<float> sound_logits(LanguageModel& model, const std::vector<int32_t>& tokens, KeyValueCache& cache) {
  const Tensor ids = Tensor::from_labels({tokens.begin() + cache.length(), tokens.end()}, model.device());
  finish_pending_work();
  const OverflowScope overflows(model.device());
  const Tensor logits = model.next_logits(ids.view({1, ids.numel()}), cache);
  check_if_unchecked(logits);
  finish_pending_work();
  std::vector<float> values = logits.values();
  return !overflows.reader()() && are_finite(values) ? values : std::vector<float>();
}

// `chance` is uniform from 0 to 1.
int32_t drawn_token(const std::vector<float>& logits, const SamplingOptions& options, double chance) {
  const auto best = std::ranges::max_element(logits);
  if (options.temperature == 0) return static_cast<int32_t>(best - logits.begin());
  std::vector<int32_t> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  if (options.top_k > 0 || options.top_p < 1) {
    const int64_t kept = options.top_k > 0 ? std::min(options.top_k, std::ssize(tokens)) : std::ssize(tokens);
    std::ranges::partial_sort(tokens, tokens.begin() + kept, {},
                              [&](int32_t token) { return std::pair(-logits[token], token); });
    tokens.resize(kept);
  }
  std::vector<double> sums(tokens.size());
  std::transform_inclusive_scan(tokens.begin(), tokens.end(), sums.begin(), std::plus(), [&](int32_t token) -> double {
    return std::exp((logits[token] - *best) / options.temperature);
  });
  const auto last = std::ranges::lower_bound(sums, options.top_p * sums.back());
  return tokens[std::upper_bound(sums.begin(), last, chance * *last) - sums.begin()];
}

}  // namespace

std::vector<int32_t> LanguageModel::generate(const std::vector<int32_t>& prompt, const SamplingOptions& options) {
  require(!prompt.empty() && std::ssize(prompt) <= context_,
          "generate: the prompt has {} tokens, and the context holds 1 to {}", prompt.size(), context_);
  require(options.max_tokens >= 0 && options.temperature >= 0 && options.top_k >= 0 && options.top_p > 0 &&
              options.top_p <= 1,
          "generate: max_tokens, temperature and top_k must be 0 or more, and top_p above 0 and at most 1");
  const EvaluationMode mode(*this);
  const Scoped as_it_was(everything_in_fp32(), everything_in_fp32());
  KeyValueCache cache;
  std::vector tokens = prompt;
  while (std::ssize(tokens) - std::ssize(prompt) < options.max_tokens && std::ssize(tokens) <= context_) {
    const std::vector<float> logits = sound_logits(*this, tokens, cache);
    if (logits.empty()) {
      require<Diverged>(!std::exchange(everything_in_fp32(), true),
                        "generate: the logits after {} tokens are not finite, even in FP32", tokens.size());
      cache = {};
      continue;
    }
    tokens.push_back(drawn_token(logits, options, uniform_of(random_bits(options.seed, tokens.size()))));
    if (std::ranges::count(options.stop_tokens, tokens.back()) > 0) break;
  }
  return {tokens.begin() + std::ssize(prompt), tokens.end()};
}

}  // namespace mezzo
