#include <algorithm>

#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/kernels/vectors.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/batch_norm/channel_rule.h"

namespace mezzo {
namespace {

using Floats = std::span<float>;

// Some whole rows of a tensor, with room for their values.
struct Part {
  int64_t offset;
  Floats first;
  Floats second;
  Floats spare;

  Floats read(const Elements& from, Floats into) const {
    from.read(offset, into);
    from.prefetch(offset + kAhead, std::ssize(into));
    return into;
  }
  void write(const Elements& to, Floats values) const {
    to.write(offset, values);
    to.prefetch(offset + kAhead, std::ssize(values));
  }

  static constexpr int64_t kAhead = 1024;
};

// A tensor as rows of channels. Its parts are so small that the next ones arrive from memory while one is worked on.
class Parts {
 public:
  explicit Parts(const Tensor& x)
      : channels_(x.size(-1)), count_(x.numel()), size_(round_up(256, channels_)), task_size_(64 * size_) {}

  template <class Work>
  void each(Work work) const {
    parallel_for(count_, task_size_, [&](int64_t begin, int64_t end) { walk(begin, end, work); });
  }

  // Each channel's partial sums of a and of a * b, where work(part) returns a and b.
  template <class Work>
  Tensor sums_of(Work work) const {
    Tensor sums = Tensor::empty({ceil_div(count_, task_size_), 2, channels_});
    parallel_for(count_, task_size_, [&, into = sums.data<float>()](int64_t begin, int64_t end) {
      std::vector<double> plain(size_);
      std::vector<double> products(size_);
      walk(begin, end, [&](const Part& part) {
        const auto [a, b] = work(part);
        for (size_t i = 0; i < a.size(); ++i) {
          plain[i] += a[i];
          products[i] += a[i] * b[i];
        }
      });
      fold(plain, into + begin / task_size_ * 2 * channels_);
      fold(products, into + (begin / task_size_ * 2 + 1) * channels_);
    });
    return sums;
  }

  // A row of a table, repeated to the length of a part, so that loops need not follow the channel.
  std::vector<float> tiled(const Tensor& table, int row) const {
    std::vector<float> values(size_);
    const float* source = table.data<float>() + row * channels_;
    for (int64_t at = 0; at < size_; at += channels_) std::copy_n(source, channels_, &values[at]);
    return values;
  }

 private:
  template <class Work>
  void walk(int64_t begin, int64_t end, const Work& work) const {
    std::vector<float> room(3 * size_);
    for (int64_t offset = begin; offset < end; offset += size_) {
      const size_t count = std::min(size_, end - offset);
      work(Part{offset, {room.data(), count}, {&room[size_], count}, {&room[2 * size_], count}});
    }
  }

  void fold(std::vector<double>& tiled_sums, float* into) const {
    for (int64_t i = size_ - channels_ - 1; i >= 0; --i) tiled_sums[i] += tiled_sums[i + channels_];
    std::copy_n(tiled_sums.begin(), channels_, into);
  }

  int64_t channels_;
  int64_t count_;
  int64_t size_;
  int64_t task_size_;
};

struct TiledNorm {
  TiledNorm(const Parts& parts, const Tensor& coefficients)
      : mean(parts.tiled(coefficients, kMean)),
        scale(parts.tiled(coefficients, kScale)),
        bias(parts.tiled(coefficients, kBias)) {}

  Floats apply(Floats x, Floats into, const Elements& type) const {
    for (size_t i = 0; i < x.size(); ++i) into[i] = normalized(x[i], mean[i], scale[i], bias[i]);
    type.round(into);
    return into;
  }

  // Times the derivative of the backward epilogue's activation, if x gives that again.
  void take_derivative(const BackwardEpilogue& epilogue, Floats g, Floats x, Floats spare, const Elements& type) const {
    if (epilogue.activation) {
      multiply_by_derivative(*epilogue.activation, apply(x, spare, type), g);
      type.round(g);
    } else if (epilogue.relu_from_x) {
      const Floats output = apply(x, spare, type);
      for (size_t i = 0; i < g.size(); ++i) g[i] = gated(g[i], !(output[i] <= 0));
    }
  }

  std::vector<float> mean;
  std::vector<float> scale;
  std::vector<float> bias;
};

void add_rounded(Floats values, Floats addend, const Elements& type) {
  for (size_t i = 0; i < values.size(); ++i) values[i] += addend[i];
  type.round(values);
}

void drop_rounded(Floats values, int64_t offset, const SampleDrop& drop, const Tensor& whole) {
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
    elements.read(row * statistics.measured + channel, {&value, 1});
    sums.first += value - origin;
    sums.second += (value - origin) * (value - origin);
  }
  return statistics.moments_from(sums, origin);
}

}  // namespace

WithSums sum_moments(Cpu, const Tensor& x) {
  const Elements elements(x);
  const auto twice = [&](const Part& part) { return std::pair(part.read(elements, part.first), part.first); };
  return {x, Parts(x).sums_of(twice)};
}

Tensor finish_statistics(Cpu, const Statistics& statistics) {
  Tensor coefficients = Tensor::empty({kCoefficientRows, statistics.weight.numel()});
  const ChannelStatistics rule(statistics, coefficients);
  if (!statistics.x.partial_sums.defined()) {
    for (int64_t c = 0; c < rule.channels; ++c) rule.use_running(rule.load(c));
    return coefficients;
  }
  const std::vector<TwoSums> sums = add_parts(statistics.x.partial_sums);
  const int64_t known = rule.channels - rule.measured;
  for (int64_t c = 0; c < known; ++c) rule.use_batch(rule.kept_moments[c], rule.load(c));
  for (int64_t c = 0; c < rule.measured; ++c) {
    const Moments moments = rule.moments_from(sums[c]);
    rule.use_batch(needs_second_look(moments) ? measure_again(statistics.x.values, rule, c, moments.mean) : moments,
                   rule.load(known + c));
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
  parts.each([&](const Part& part) {
    const Floats values = norm.apply(part.read(x, part.spare), part.first, x);
    drop_rounded(values, part.offset, normalization.drop, normalization.x);
    flag.raise_if(!are_finite(values));
    if (addend) {
      const Floats term = part.read(addend, part.second);
      add_rounded(values, addend_is_raw ? addend_norm.apply(term, part.spare, x) : term, x);
      for (size_t i = are_finite(values) ? values.size() : 0; i < values.size(); ++i)
        flag.raise_if(!is_finite(values[i]) && (is_finite(term[i]) || !normalization.addend_may_mask));
    }
    if (mask != nullptr) std::ranges::transform(values, mask + part.offset, [](float value) { return !(value <= 0); });
    if (normalization.relu) std::ranges::transform(values, values.begin(), [](float value) { return rectify(value); });
    if (normalization.activation) apply_activation(*normalization.activation, values);
    part.write(out, values);
  });
  return result;
}

WithSums run_backward_epilogue(Cpu, const Tensor& dy, const BackwardEpilogue& epilogue) {
  const Parts parts(dy);
  const TiledNorm norm(parts, epilogue.coefficients);
  const bool stores = epilogue.must_store();
  const Tensor result = stores ? empty_like(dy) : dy;
  const Elements input(epilogue.x);
  const Elements gradient(dy);
  const Elements other(epilogue.other);
  const Elements out(result);
  const uint8_t* mask = epilogue.mask.defined() ? epilogue.mask.data<uint8_t>() : nullptr;
  const auto gated_and_centred = [&](const Part& part) {
    const Floats g = part.read(gradient, part.first);
    const Floats x = part.read(input, part.second);
    if (other) add_rounded(g, part.read(other, part.spare), input);
    if (mask != nullptr) {
      const uint8_t* open = mask + part.offset;
      for (size_t i = 0; i < g.size(); ++i) g[i] = gated(g[i], open[i] != 0);
    }
    norm.take_derivative(epilogue, g, x, part.spare, input);
    if (stores) part.write(out, g);
    for (size_t i = 0; i < x.size(); ++i) x[i] -= norm.mean[i];
    return std::pair(g, x);
  };
  return {result, parts.sums_of(gated_and_centred)};
}

Tensor sums_behind_drop(Cpu cpu, const WithSums& g, const BackwardEpilogue& epilogue, const SampleDrop& drop) {
  const Tensor passed = dropped(g.values, drop.key, {drop.probability, epilogue.x.numel() / epilogue.x.size(0)});
  return run_backward_epilogue(cpu, passed, {epilogue.x, epilogue.coefficients}).partial_sums;
}

void finish_gradient_sums(Cpu, const GradientSums& sums) {
  const ChannelGradients rule(sums);
  const std::vector<TwoSums> totals = add_parts(sums.partial_sums);
  for (int64_t c = 0; c < rule.channels; ++c) rule.use(totals[c], rule.inverse_deviations[c], c);
}

Tensor norm_input_gradient(Cpu cpu, const Tensor& g, const BackwardEpilogue& epilogue, const GradientSums& sums,
                           const SampleDrop& drop) {
  finish_gradient_sums(cpu, sums);
  Tensor dx = empty_like(g);
  const Parts parts(epilogue.x);
  const TiledNorm norm(parts, epilogue.coefficients);
  const std::vector<float> through_mean = parts.tiled(sums.terms, kThroughMean);
  const std::vector<float> through_variance = parts.tiled(sums.terms, kThroughVariance);
  const Elements input(epilogue.x);
  const Elements gradient(g);
  const Elements out(dx);
  parts.each([&](const Part& part) {
    const Floats values = part.read(gradient, part.first);
    const Floats x = part.read(input, part.second);
    norm.take_derivative(epilogue, values, x, part.spare, input);
    drop_rounded(values, part.offset, drop, epilogue.x);
    for (size_t i = 0; i < x.size(); ++i) {
      values[i] = input_gradient(values[i], x[i] - norm.mean[i], norm.scale[i], through_mean[i], through_variance[i]);
    }
    part.write(out, values);
  });
  return dx;
}

}  // namespace mezzo
