#include <algorithm>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/batch_norm/channel_rule.h"
#include "mezzo/ops/dropout/kernels.h"

namespace mezzo {
namespace {

// A tensor as rows of channels, cut into parts of whole rows that fit the first-level cache.
class Parts {
 public:
  explicit Parts(const Tensor& x)
      : channels_(x.size(-1)), count_(x.numel()), grain_(round_up(Elements::kChunk, channels_)) {}

  // Calls work(offset, count) for each part. A thread takes neighbours together, so that the processor reads ahead.
  template <class Work>
  void each(Work work) const {
    constexpr int64_t kPartsPerTask = 16;
    parallel_for(count_, kPartsPerTask * grain_, [&](int64_t begin, int64_t end) {
      for (int64_t offset = begin; offset < end; offset += grain_) work(offset, std::min(grain_, end - offset));
    });
  }

  // A row of a table, repeated to the length of a part, so that loops need not follow the channel.
  std::vector<float> tiled(const Tensor& table, int row) const {
    std::vector<float> values(grain_);
    const float* source = table.data<float>() + row * channels_;
    for (int64_t at = 0; at < grain_; at += channels_) std::copy_n(source, channels_, &values[at]);
    return values;
  }

  Tensor new_sums() const { return Tensor::zeros({ceil_div(count_, grain_), 2, channels_}); }

  // Takes the sums of a and of a * b, for the part at `offset`.
  void sum(float* sums, int64_t offset, const std::vector<float>& a, const std::vector<float>& b) const {
    std::vector<double> both(2 * channels_);
    double* __restrict first = both.data();
    double* __restrict second = first + channels_;
    for (int64_t row = 0; row < std::ssize(a); row += channels_) {
      for (int64_t c = 0; c < channels_; ++c) {
        first[c] += a[row + c];
        second[c] += a[row + c] * b[row + c];
      }
    }
    std::ranges::copy(both, sums + offset / grain_ * 2 * channels_);
  }

 private:
  int64_t channels_;
  int64_t count_;
  int64_t grain_;
};

struct TiledNorm {
  TiledNorm(const Parts& parts, const Tensor& coefficients)
      : mean(parts.tiled(coefficients, kMean)),
        scale(parts.tiled(coefficients, kScale)),
        shift(parts.tiled(coefficients, kShift)) {}

  std::vector<float> apply(std::vector<float> values, const Elements& type) const {
    for (size_t i = 0; i < values.size(); ++i) values[i] = normalized(values[i], mean[i], scale[i], shift[i]);
    type.round(values);
    return values;
  }

  void shut(std::vector<float>& g, const std::vector<float>& x, const Elements& type) const {
    const std::vector<float> output = apply(x, type);
    for (size_t i = 0; i < g.size(); ++i) g[i] = gated(g[i], !(output[i] <= 0));
  }

  std::vector<float> mean;
  std::vector<float> scale;
  std::vector<float> shift;
};

void add_rounded(std::vector<float>& values, const std::vector<float>& addend, const Elements& type) {
  for (size_t i = 0; i < values.size(); ++i) values[i] += addend[i];
  type.round(values);
}

void drop_rounded(std::vector<float>& values, int64_t offset, const SampleDrop& drop, const Tensor& whole) {
  if (!drop.defined()) return;
  const DropRule rule{drop.probability, whole.numel() / whole.size(0)};
  const uint64_t key = *drop.key.data<uint64_t>();
  for (float& value : values) value *= rule.factor(key, offset++);
  Elements(whole).round(values);
}

std::vector<TwoSums> add_parts(const Tensor& partial_sums) {
  const int64_t channels = partial_sums.size(-1);
  std::vector<TwoSums> sums(channels);
  const float* part = partial_sums.data<float>();
  for (int64_t left = partial_sums.size(0); left > 0; --left, part += 2 * channels) {
    for (int64_t c = 0; c < channels; ++c) {
      sums[c].first += part[c];
      sums[c].second += part[channels + c];
    }
  }
  return sums;
}

Moments measure_again(const Tensor& x, const ChannelStatistics& statistics, int64_t channel, double origin) {
  const Elements elements(x);
  TwoSums sums;
  for (int64_t row = 0; row < statistics.rows; ++row) {
    float value = 0;
    elements.read(row * statistics.channels + channel, {&value, 1});
    sums.first += value - origin;
    sums.second += (value - origin) * (value - origin);
  }
  return moments_from(sums, statistics.rows, origin);
}

}  // namespace

WithSums sum_moments(Cpu, const Tensor& x) {
  const Parts parts(x);
  const Elements elements(x);
  const Tensor sums = parts.new_sums();
  parts.each([&, into = sums.data<float>()](int64_t offset, int64_t count) {
    const std::vector<float> values = elements.read(offset, count);
    parts.sum(into, offset, values, values);
  });
  return {x, sums};
}

Tensor finish_statistics(Cpu, const Statistics& statistics) {
  Tensor coefficients = Tensor::empty({kCoefficientRows, statistics.weight.numel()});
  const ChannelStatistics rule(statistics, coefficients);
  if (!statistics.x.partial_sums.defined()) {
    for (int64_t c = 0; c < rule.channels; ++c) rule.use_running(c);
    return coefficients;
  }
  const std::vector<TwoSums> sums = add_parts(statistics.x.partial_sums);
  for (int64_t c = 0; c < rule.channels; ++c) {
    const Moments moments = moments_from(sums[c], rule.rows);
    rule.use_batch(needs_second_look(moments) ? measure_again(statistics.x.values, rule, c, moments.mean) : moments, c);
  }
  return coefficients;
}

Normalized normalize(Cpu, const Normalization& normalization) {
  const Parts parts(normalization.x);
  const Elements x(normalization.x);
  const Elements addend(normalization.addend);
  const bool addend_is_raw = normalization.addend_coefficients.defined();
  const TiledNorm norm(parts, normalization.coefficients);
  const TiledNorm addend_norm(parts, addend_is_raw ? normalization.addend_coefficients : normalization.coefficients);
  Normalized result{empty_like(normalization.x)};
  if (addend && normalization.relu) result.mask = Tensor::empty(normalization.x.shape(), DType::kUInt8);
  const Elements out(result.values);
  uint8_t* mask = result.mask.defined() ? result.mask.data<uint8_t>() : nullptr;
  const OverflowFlag flag = overflow_flag(normalization.x.device());
  parts.each([&](int64_t offset, int64_t count) {
    std::vector<float> values = norm.apply(x.read(offset, count), x);
    drop_rounded(values, offset, normalization.drop, normalization.x);
    flag.raise_if(!are_finite(values));
    if (addend) {
      const std::vector<float> term = addend.read(offset, count);
      add_rounded(values, addend_is_raw ? addend_norm.apply(term, x) : term, x);
      for (int64_t i = are_finite(values) ? count : 0; i < count; ++i)
        flag.raise_if(!is_finite(values[i]) && (is_finite(term[i]) || !normalization.addend_may_mask));
    }
    if (mask != nullptr) std::ranges::transform(values, mask + offset, [](float value) { return !(value <= 0); });
    if (normalization.relu) std::ranges::transform(values, values.begin(), [](float value) { return rectify(value); });
    out.write(offset, values);
  });
  return result;
}

WithSums gate_and_sum(Cpu, const Tensor& dy, const Gate& gate) {
  const Parts parts(dy);
  const TiledNorm norm(parts, gate.coefficients);
  WithSums result{gate.must_store() ? empty_like(dy) : dy, parts.new_sums()};
  const Elements input(gate.x);
  const Elements gradient(dy);
  const Elements other(gate.other);
  const Elements out(result.values);
  const uint8_t* mask = gate.mask.defined() ? gate.mask.data<uint8_t>() : nullptr;
  parts.each([&, into = result.partial_sums.data<float>()](int64_t offset, int64_t count) {
    std::vector<float> g = gradient.read(offset, count);
    std::vector<float> x = input.read(offset, count);
    if (other) add_rounded(g, other.read(offset, count), input);
    if (mask != nullptr) {
      for (int64_t i = 0; i < count; ++i) g[i] = gated(g[i], mask[offset + i] != 0);
    }
    if (gate.relu_from_x) norm.shut(g, x, input);
    if (gate.must_store()) out.write(offset, g);
    for (int64_t i = 0; i < count; ++i) x[i] -= norm.mean[i];
    parts.sum(into, offset, g, x);
  });
  return result;
}

Tensor sums_behind_drop(Cpu cpu, const WithSums& g, const Gate& gate, const SampleDrop& drop) {
  const Tensor passed = dropped(g.values, drop.key, {drop.probability, gate.x.numel() / gate.x.size(0)});
  return gate_and_sum(cpu, passed, {gate.x, gate.coefficients}).partial_sums;
}

void finish_gradient_sums(Cpu, const GradientSums& sums) {
  const ChannelGradients rule(sums);
  const std::vector<TwoSums> totals = add_parts(sums.partial_sums);
  for (int64_t c = 0; c < rule.channels; ++c) rule.use(totals[c], c);
}

Tensor norm_input_gradient(Cpu, const Tensor& g, const Gate& gate, const Tensor& terms, const SampleDrop& drop) {
  Tensor dx = empty_like(g);
  const Parts parts(gate.x);
  const TiledNorm norm(parts, gate.coefficients);
  const std::vector<float> through_mean = parts.tiled(terms, kThroughMean);
  const std::vector<float> through_variance = parts.tiled(terms, kThroughVariance);
  const Elements input(gate.x);
  const Elements gradient(g);
  const Elements out(dx);
  parts.each([&](int64_t offset, int64_t count) {
    std::vector<float> values = gradient.read(offset, count);
    const std::vector<float> x = input.read(offset, count);
    if (gate.relu_from_x) norm.shut(values, x, input);
    drop_rounded(values, offset, drop, gate.x);
    for (int64_t i = 0; i < count; ++i) {
      values[i] = input_gradient(values[i], x[i] - norm.mean[i], norm.scale[i], through_mean[i], through_variance[i]);
    }
    out.write(offset, values);
  });
  return dx;
}

}  // namespace mezzo
