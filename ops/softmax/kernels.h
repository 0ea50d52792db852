#pragma once

#include <cmath>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {

// All arithmetic here is FP32; only a gradient rounds, as it is stored.

void softmax_rows(Cpu, const Tensor& logits, const Tensor& out, bool logarithm = false);
void softmax_rows(Cuda, const Tensor& logits, const Tensor& out, bool logarithm = false);

void softmax_gradient(Cpu, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm = false);
void softmax_gradient(Cuda, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm = false);

// Of each row, and at least FP32's smallest normal number.
void row_maxima(Cpu, const Tensor& x, const Tensor& out);
void row_maxima(Cuda, const Tensor& x, const Tensor& out);

// A softmax of nothing but -inf is NaN. So a mask is split into a bias, which leaves such a row open, and a factor that
// clears the row afterwards.
struct SplitMask {
  Tensor bias;   // its rows may be padded by up to 7 zeros
  Tensor alive;  // [..., 1]: 0 for a row that is masked throughout, else 1
};

struct MaskRule {
  constexpr bool hides(int64_t row, int64_t column, float value) const {
    return value <= kMasked || (causal_rows > 0 && column > row % causal_rows + diagonal);
  }
  constexpr float bias(int64_t row, int64_t column, float value, bool alive) const {
    return !alive && opens_dead_rows ? 0 : hides(row, column, value) ? -INFINITY : value;
  }

  int64_t causal_rows = 0;      // of each matrix, whose upper triangle is hidden too
  int64_t repeats = 1;          // each row of the mask makes so many
  int64_t diagonal = 0;         // the last column that a matrix's first row sees
  bool opens_dead_rows = true;  // else they stay -inf, for a kernel that finds them itself
};
void split_mask(Cpu, const Tensor& mask, MaskRule rule, const SplitMask& split);
void split_mask(Cuda, const Tensor& mask, MaskRule rule, const SplitMask& split);

// What one row's softmax needs. A NaN that the maximum drops comes back in the sum.
struct RowSummary {
  float maximum;
  float sum_of_exponentials;

  MEZZO_PORTABLE float probability(float logit) const { return expf(logit - maximum) / sum_of_exponentials; }
  MEZZO_PORTABLE float output(float logit, bool logarithm) const {
    return logarithm ? logit - maximum - logf(sum_of_exponentials) : probability(logit);
  }
};

// `total` is the row's sum of these terms.
MEZZO_PORTABLE float softmax_term(float y, float dy, bool logarithm) { return logarithm ? dy : y * dy; }
MEZZO_PORTABLE float softmax_derivative(float y, float dy, float total, bool logarithm) {
  return logarithm ? dy - expf(y) * total : y * (dy - total);
}

}  // namespace mezzo
