#include <algorithm>
#include <numeric>

#include <array>
#include "mezzo/framework/kernels/vectors.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/ops/reduce/rows.h"
#include "mezzo/ops/softmax/loss_kernels.h"

namespace mezzo {
namespace {

// In lanes, because one chain of operations would wait for each in turn.
template <class T, class Term, class Combine>
T fold_in_lanes(int64_t count, T start, Term term, Combine combine) {
  constexpr int64_t kLanes = 16;
  std::array<T, kLanes> lanes;
  lanes.fill(start);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] = combine(lanes[lane], term(i + lane));
  }
  for (; i < count; ++i) lanes[0] = combine(lanes[0], term(i));
  return std::accumulate(lanes.begin(), lanes.end(), start, combine);
}

auto sum_over(const std::vector<float>& logits) {
  return [&logits](auto term) {
    return static_cast<float>(
        fold_in_lanes(std::ssize(logits), 0.0, [&](int64_t i) -> double { return term(i, logits[i]); }, std::plus()));
  };
}

struct RowExponentials {
  explicit RowExponentials(const std::vector<float>& logits)
      : values(logits),
        summary{fold_in_lanes(
            std::ssize(logits), logits[0], [&](int64_t i) { return logits[i]; },
            [](float a, float b) { return b > a ? b : a; })} {
    for (float& value : values) value -= summary.maximum;
    apply_activation(Op::kExp, values);
    summary.sum_of_exponentials = sum_over(values)([](int64_t, float value) { return value; });
  }

  std::vector<float> values;
  RowSummary summary;
};

}  // namespace

void softmax_rows(Cpu, const Tensor& logits, const Tensor& out, bool logarithm) {
  for_each_row(logits, out, [&](int64_t, std::vector<float>& values) {
    const auto [exponentials, summary] = RowExponentials(values);
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = logarithm ? summary.output(values[i], true) : exponentials[i] / summary.sum_of_exponentials;
  });
}

void softmax_gradient(Cpu, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm) {
  for_each_row(dy, dx, [&, all = y.data<float>()](int64_t row, std::vector<float>& values) {
    const float* outputs = all + row * std::ssize(values);
    const float total =
        sum_over(values)([&](int64_t i, float value) { return softmax_term(outputs[i], value, logarithm); });
    for (size_t i = 0; i < values.size(); ++i) values[i] = softmax_derivative(outputs[i], values[i], total, logarithm);
  });
}

void row_maxima(Cpu, const Tensor& x, const Tensor& out) {
  for_each_row(x, {}, [maxima = out.data<float>()](int64_t row, const std::vector<float>& values) {
    maxima[row] = std::max(0x1p-126F, std::ranges::max(values));
  });
}

void split_mask(Cpu, const Tensor& mask, MaskRule rule, const SplitMask& split) {
  const Elements bias(split.bias);
  const Elements alive(split.alive);
  const int64_t pitch = split.bias.size(-1);
  for_each_row(mask, {}, [&](int64_t source, const std::vector<float>& values) {
    for (int64_t row = source * rule.repeats; row < (source + 1) * rule.repeats; ++row) {
      bool any = false;
      for (int64_t i = 0; i < std::ssize(values); ++i) any = any || !rule.hides(row, i, values[i]);
      std::vector<float> line(pitch);
      for (int64_t i = 0; i < std::ssize(values); ++i) line[i] = rule.bias(row, i, values[i], any);
      bias.write(row * pitch, line);
      alive.write(row, std::vector<float>{any ? 1.0F : 0.0F});
    }
  });
}

void run_cross_entropy(Cpu, const CrossEntropy& problem, const LossResults& results) {
  const LabelRule rule(problem);
  const std::span labels(problem.labels.data<int32_t>(), problem.labels.numel());
  double counted = 0;
  for (const int32_t label : labels) counted += rule.weight_of_row(label);
  const double divisor = divisor_of(counted, problem.options.sum);
  const float row_weight = *problem.row_weight.data<float>() = static_cast<float>(1 / divisor);
  const bool has_loss = results.loss.defined();
  const bool has_gradient = results.dx.defined();
  const float factor = has_gradient ? *results.dy.data<float>() * row_weight : 0;
  const OverflowFlag flag = overflow_flag(problem.logits.device());
  std::vector<float> losses(labels.size());
  for_each_row(problem.logits.alias({problem.rows(), problem.pitch()}), results.dx,
               [&](int64_t row, std::vector<float>& values) {
                 const std::vector<float> logits(values.begin(), values.begin() + problem.classes);
                 const int32_t label = labels[row];
                 const auto [exponentials, summary] = RowExponentials(logits);
                 if (has_loss && rule.counts(label))
                   losses[row] =
                       rule.row_loss(summary, label, rule.is_class(label) ? logits[label] : NAN, sum_over(logits));
                 if (has_loss && problem.checks && !are_finite(logits)) {
                   flag.raise_if(true);
                   losses[row] = NAN;
                 }
                 if (!has_gradient) return;
                 const LabelRule::Derivatives slopes = rule.slopes(summary, label, factor, sum_over(logits));
                 for (int64_t i = 0; i < std::ssize(values); ++i)
                   values[i] = i < problem.classes ? slopes.at(exponentials[i], i) : 0;
               });
  if (has_loss)
    *results.loss.data<float>() = static_cast<float>(std::accumulate(losses.begin(), losses.end(), 0.0) / divisor);
}

void row_weights(Cpu, const LabelRule& rule, const Tensor& labels, const Tensor& out) {
  std::ranges::transform(std::span(labels.data<int32_t>(), labels.numel()), out.data<float>(),
                         [&](int32_t label) { return rule.weight_of_row(label); });
}

}  // namespace mezzo
