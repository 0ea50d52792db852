#pragma once

#include <algorithm>

#include "mezzo/ops/batch_norm/kernels.h"

namespace mezzo {

// The arithmetic for one channel, which both back ends share.

struct TwoSums {
  double first = 0;
  double second = 0;
};

struct Moments {
  double mean = 0;
  double variance = 0;
};

// FP32 sums of squares cancel when the mean is over 16 deviations, and can overflow. Such a channel is measured again,
// around its mean and in double.
MEZZO_PORTABLE bool needs_second_look(Moments moments) {
  return std::isfinite(moments.mean) &&
         !(std::isfinite(moments.variance) && moments.variance * 256 >= moments.mean * moments.mean);
}

struct ChannelStatistics {
  ChannelStatistics(const Statistics& of, const Tensor& table)
      : channels(of.weight.numel()),
        measured(of.x.values.size(-1)),
        rows(of.x.values.numel() / measured),
        share(1 / static_cast<double>(rows)),
        unbiasing(static_cast<double>(rows) / static_cast<double>(std::max<int64_t>(rows - 1, 1))),
        weight(of.weight.data<float>()),
        bias(of.bias.data<float>()),
        running_mean(of.running_mean.defined() ? of.running_mean.data<float>() : nullptr),
        running_variance(of.running_mean.defined() ? of.running_variance.data<float>() : nullptr),
        coefficients(table.data<float>()),
        kept_moments(of.moments.defined() ? of.moments.data<Moments>() : nullptr),
        flag(overflow_flag(table.device())),
        momentum(of.momentum),
        epsilon(of.epsilon) {}

  // From the sums of x - origin and of its square. The mean is a quotient, so that a constant channel's is exact.
  MEZZO_PORTABLE Moments moments_from(TwoSums sums, double origin = 0) const {
    const double offset = sums.first / static_cast<double>(rows);
    const double variance = sums.second * share - offset * offset;
    return {origin + offset, variance < 0 ? 0 : variance};
  }

  // A kernel loads these first, so that it does not wait for each in turn at its end.
  struct Channel {
    int64_t index;
    float weight;
    float bias;
    float running_mean;
    float running_variance;
  };
  MEZZO_PORTABLE Channel load(int64_t channel) const {
    const bool has_running = running_mean != nullptr;
    return {channel, weight[channel], bias[channel], has_running ? running_mean[channel] : 0,
            has_running ? running_variance[channel] : 0};
  }

  MEZZO_PORTABLE void use_running(const Channel& channel) const {
    use({channel.running_mean, channel.running_variance}, channel);
  }

  MEZZO_PORTABLE void use_batch(Moments moments, const Channel& channel) const {
    use(moments, channel);
    if (kept_moments != nullptr) kept_moments[channel.index] = moments;
    if (running_mean == nullptr) return;
    const double unbiased = moments.variance * unbiasing;
    const auto mean = static_cast<float>((1 - momentum) * channel.running_mean + momentum * moments.mean);
    const auto variance = static_cast<float>((1 - momentum) * channel.running_variance + momentum * unbiased);
    if (!(std::isfinite(mean) && std::isfinite(variance))) return flag.raise_if(true);
    running_mean[channel.index] = mean;
    running_variance[channel.index] = variance;
  }

  MEZZO_PORTABLE void use(Moments moments, const Channel& channel) const {
    const auto inverse_deviation = static_cast<float>(1 / std::sqrt(moments.variance + epsilon));
    float* own = coefficients + channel.index;
    own[kMean * channels] = static_cast<float>(moments.mean);
    own[kScale * channels] = channel.weight * inverse_deviation;
    own[kBias * channels] = channel.bias;
    own[kInverseDeviation * channels] = inverse_deviation;
  }

  int64_t channels;
  int64_t measured;  // how many of the last channels x has
  int64_t rows;
  // A small norm would feel a GPU's divisions in double.
  double share;
  double unbiasing;
  const float* weight;
  const float* bias;
  float* running_mean;
  float* running_variance;
  float* coefficients;
  Moments* kept_moments;
  OverflowFlag flag;
  double momentum;
  double epsilon;
};

struct ChannelGradients {
  explicit ChannelGradients(const GradientSums& sums)
      : channels(sums.of_weight.numel()),
        share(sums.share),
        inverse_deviations(sums.coefficients.data<float>() + kInverseDeviation * channels),
        of_weight(sums.of_weight.data<float>()),
        of_bias(sums.of_bias.data<float>()),
        terms(sums.terms.data<float>()) {}

  MEZZO_PORTABLE void use(TwoSums sums, double inverse_deviation, int64_t channel) const {
    of_bias[channel] = static_cast<float>(sums.first);
    of_weight[channel] = static_cast<float>(sums.second * inverse_deviation);
    write_terms(sums, inverse_deviation, channel, terms);
  }

  MEZZO_PORTABLE void write_terms(TwoSums sums, double inverse_deviation, int64_t channel, float* table) const {
    table[kThroughMean * channels + channel] = static_cast<float>(sums.first * share);
    table[kThroughVariance * channels + channel] =
        static_cast<float>(sums.second * share * inverse_deviation * inverse_deviation);
  }

  int64_t channels;
  double share;
  const float* inverse_deviations;
  float* of_weight;
  float* of_bias;
  float* terms;
};

}  // namespace mezzo
