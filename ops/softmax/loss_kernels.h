#pragma once

#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {

struct CrossEntropy {
  int64_t rows() const { return labels.numel(); }
  int64_t pitch() const { return logits.numel() / rows(); }

  Tensor logits;  // its rows may be longer than the classes
  int64_t classes;
  Tensor labels;
  CrossEntropyOptions options;
  Tensor class_weights;
  Tensor row_weight;  // FP32 scalar: what multiplies the sum over the rows
  bool checks;        // an inf or NaN in the logits raises the overflow flag, and makes the loss NaN
};

// The loss, or dx for that dy, or both in one pass. dx is like the logits, with zeros beyond the classes, and may be
// the same memory. With a loss this fills in `row_weight`.
struct LossResults {
  Tensor loss;
  Tensor dy;
  Tensor dx;
  // With this, each row of dx starts with its values in E5M2. None is larger than dy times the rows' weight, which
  // gives the scale.
  Tensor inverse_scale;
};
bool can_cast_in_place(Cuda, const CrossEntropy& problem);
void run_cross_entropy(Cpu, const CrossEntropy& problem, const LossResults& results);
void run_cross_entropy(Cuda, const CrossEntropy& problem, const LossResults& results);

struct LabelRule {
  LabelRule(const CrossEntropyOptions& options, const Tensor& class_weights, int64_t class_count)
      : smoothing(options.label_smoothing),
        ignored(options.ignored_label),
        classes(class_count),
        weights(class_weights.defined() ? class_weights.data<float>() : nullptr) {}
  explicit LabelRule(const CrossEntropy& of) : LabelRule(of.options, of.class_weights, of.classes) {}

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

  // Of a row's loss, times `factor`.
  struct Derivatives {
    MEZZO_PORTABLE float at(float exponential, int64_t column) const {
      const float target = column == label ? of_label : of_others;
      return counts ? factor * fmaf(exponential, gain, weights != nullptr ? -target * weights[column] : -target)
                    : factor * 0;
    }

    float factor;
    float gain;
    float of_label;
    float of_others;
    int32_t label;
    bool counts;
    const float* weights;
  };
  template <class Sum>
  MEZZO_PORTABLE Derivatives slopes(RowSummary row, int32_t label, float factor, Sum sum) const {
    const float share = smoothing / static_cast<float>(classes);
    return {is_class(label) || !counts(label) ? factor : NAN,
            total_target(label, sum) / row.sum_of_exponentials,
            1 - smoothing + share,
            share,
            label,
            counts(label),
            weights};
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
