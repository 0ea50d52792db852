#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "mezzo/framework/runtime/execution.h"

namespace mezzo {

// For one pass over some images, where timing kernels would take longer than they save.
inline constexpr ExecutionOptions kByRule = {.deterministic = true};

// By the sigmoid where an image may have several classes or there is but one logit, and else by the softmax.
inline std::vector<float> probabilities_of(std::span<const float> logits, bool multi_label) {
  if (logits.empty()) return {};
  multi_label = multi_label || logits.size() == 1;
  const float largest = std::ranges::max(logits);
  std::vector<float> all(logits.size());
  std::ranges::transform(logits, all.begin(),
                         [&](float x) { return multi_label ? 1 / (1 + std::exp(-x)) : std::exp(x - largest); });
  const auto total = static_cast<float>(multi_label ? 1 : std::accumulate(all.begin(), all.end(), 0.0));
  for (float& each : all) each /= total;
  return all;
}

}  // namespace mezzo
