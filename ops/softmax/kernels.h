#pragma once

#include <cmath>

#include "mezzo/framework/runtime/backend.h"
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
    return value <= kMasked || (causal_rows > 0 && column > row % causal_rows);
  }
  constexpr float bias(int64_t row, int64_t column, float value, bool alive) const {
    return !alive ? 0 : hides(row, column, value) ? -INFINITY : value;
  }

  int64_t causal_rows = 0;  // of each matrix, whose upper triangle is hidden too
  int64_t repeats = 1;      // each row of the mask makes so many
};
void split_mask(Cpu, const Tensor& mask, MaskRule rule, const SplitMask& split);
void split_mask(Cuda, const Tensor& mask, MaskRule rule, const SplitMask& split);

struct CrossEntropy {
  Tensor logits;
  Tensor labels;
  CrossEntropyOptions options;
  Tensor class_weights;
  Tensor row_weight;  // FP32 scalar: what multiplies the sum over the rows
};

// Also fills in `row_weight`.
void mean_loss(Cpu, const CrossEntropy& problem, const Tensor& loss);
void mean_loss(Cuda, const CrossEntropy& problem, const Tensor& loss);

void loss_gradient(Cpu, const CrossEntropy& problem, const Tensor& dy, const Tensor& dx);
void loss_gradient(Cuda, const CrossEntropy& problem, const Tensor& dy, const Tensor& dx);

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
MEZZO_PORTABLE float softmax_slope(float y, float dy, float total, bool logarithm) {
  return logarithm ? dy - expf(y) * total : y * (dy - total);
}

struct LabelRule {
  LabelRule(const CrossEntropyOptions& options, const Tensor& class_weights, int64_t class_count)
      : smoothing(options.label_smoothing),
        ignored(options.ignored_label),
        classes(class_count),
        weights(class_weights.defined() ? class_weights.data<float>() : nullptr) {}
  explicit LabelRule(const CrossEntropy& of) : LabelRule(of.options, of.class_weights, of.logits.size(1)) {}

  constexpr bool counts(int32_t label) const { return label != kIgnoredLabel && label != ignored; }
  constexpr bool is_class(int32_t label) const { return label >= 0 && label < classes; }
  constexpr float weight_of(int64_t column) const { return weights != nullptr ? weights[column] : 1; }
  constexpr float weight_of_row(int32_t label) const {
    return !counts(label) ? 0 : is_class(label) ? weight_of(label) : 1;
  }

  // The sum of a row's weighted targets. sum(term) adds up term(column, logit) over the row.
  template <class Sum>
  MEZZO_PORTABLE float total_target(int32_t label, Sum sum) const {
    if (weights == nullptr) return 1;
    const float all = smoothing > 0 ? sum([&](int64_t column, float) { return weights[column]; }) : 0;
    return (1 - smoothing) * weight_of_row(label) + smoothing * all / static_cast<float>(classes);
  }

  template <class Sum>
  MEZZO_PORTABLE float row_loss(RowSummary row, int32_t label, float label_logit, Sum sum) const {
    // The distance below the maximum is infinite for a masked class, so it is taken only with smoothing.
    const auto gap = [&](int64_t column, float logit) {
      return weight_of(column) * (row.maximum - logit) / static_cast<float>(classes);
    };
    const float smoothed = smoothing > 0 ? smoothing * sum(gap) : 0;
    return total_target(label, sum) * logf(row.sum_of_exponentials) +
           (1 - smoothing) * weight_of_row(label) * (row.maximum - label_logit) + smoothed;
  }

  MEZZO_PORTABLE float logit_gradient(RowSummary row, float total, float logit, int64_t column, int32_t label) const {
    if (!counts(label)) return 0;
    if (!is_class(label)) return NAN;
    const float weight = weight_of(column);
    return total * row.probability(logit) - weight * smoothing / static_cast<float>(classes) -
           (column == label ? weight * (1 - smoothing) : 0);
  }

  float smoothing;
  int32_t ignored;
  int64_t classes;
  const float* weights;
};

// With no row that counts, the loss is 0.
constexpr double divisor_of(double counted, bool sum) { return sum || counted == 0 ? 1 : counted; }

// Each row's weight, in FP32.
void row_weights(Cpu, const LabelRule& rule, const Tensor& labels, const Tensor& out);
void row_weights(Cuda, const LabelRule& rule, const Tensor& labels, const Tensor& out);

}  // namespace mezzo
