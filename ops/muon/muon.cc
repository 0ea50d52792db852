#include "mezzo/ops/muon/muon.h"

#include <cmath>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/reduce/reduce.h"

namespace mezzo {
namespace {

Tensor norm_of(const Tensor& x) { return clamp(sqrt(sum(x * x)), 1e-7F, INFINITY); }

// Brings every singular value near 1. None exceeds 1.3 on the way, so FP16 has the range, and more bits than BF16.
Tensor orthogonalized(const Tensor& matrix, int steps) {
  constexpr float kLinear = 3.4445F;
  constexpr float kCubic = -4.7750F;
  constexpr float kQuintic = 2.0315F;
  const bool is_tall = matrix.size(0) > matrix.size(1);
  const auto times = [](const Tensor& a, const Tensor& b, Transposes transposes = {}) {
    return batched_gemm(a, b, transposes, false);
  };
  Tensor x = cast(matrix / norm_of(matrix), DType::kFloat16);
  for (int step = 0; step < steps; ++step) {
    // The Gram matrix of the shorter side.
    const Tensor gram = times(x, x, {is_tall, !is_tall});
    const Tensor polynomial = gram * kCubic + times(gram, gram) * kQuintic;
    x = x * kLinear + (is_tall ? times(x, polynomial) : times(polynomial, x));
  }
  return x;
}

}  // namespace

UpdateRule muon_rule(const MuonOptions& options) {
  require(options.momentum >= 0 && options.momentum < 1, "momentum must be at least 0 and below 1, not {}",
          options.momentum);
  require(options.newton_schulz_steps >= 1 && options.newton_schulz_steps < 100,
          "newton_schulz_steps must be 1 to 99, not {}", options.newton_schulz_steps);
  UpdateRule rule = composed_rule("muon", 1, [options](ParameterUpdate& update) {
    const Tensor fresh = update.gradient * (1 - options.momentum);
    const Tensor& velocity = update.moments[0] = update.moments[0] * options.momentum + fresh;
    const Tensor direction = options.nesterov ? velocity * options.momentum + fresh : velocity;
    const int64_t rows = direction.size(0);
    const int64_t columns = direction.numel() / rows;
    const Tensor step = orthogonalized(direction.alias({rows, columns}), options.newton_schulz_steps);
    const float gain = std::sqrt(std::max(1.0F, static_cast<float>(rows) / static_cast<float>(columns)));
    if (options.fixed_norm)
      update.weight = update.weight / (norm_of(update.weight) / std::sqrt(static_cast<float>(rows)));
    update.weight =
        update.weight * (1 - update.lr * update.weight_decay) - step.alias(direction.shape()) * (update.lr * gain);
  });
  rule.least_rank = 2;
  rule.is_independent = true;
  return rule;
}

}  // namespace mezzo
