#include <algorithm>
#include <numeric>

#include "mezzo/ops/reduce/rows.h"
#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {
namespace {

RowSummary summarize(const std::vector<float>& logits) {
  const float maximum = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - maximum);
  return {maximum, static_cast<float>(total)};
}

auto sum_over(const std::vector<float>& logits) {
  return [&logits](auto term) {
    double total = 0;
    for (int64_t i = 0; i < std::ssize(logits); ++i) total += term(i, logits[i]);
    return static_cast<float>(total);
  };
}

}  // namespace

void softmax_rows(Cpu, const Tensor& logits, const Tensor& out, bool logarithm) {
  for_each_row(logits, out, [&](int64_t, std::vector<float>& values) {
    const RowSummary summary = summarize(values);
    for (float& value : values) value = summary.output(value, logarithm);
  });
}

void softmax_gradient(Cpu, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm) {
  for_each_row(dy, dx, [&, all = y.data<float>()](int64_t row, std::vector<float>& values) {
    const float* outputs = all + row * std::ssize(values);
    const float total =
        sum_over(values)([&](int64_t i, float value) { return softmax_term(outputs[i], value, logarithm); });
    for (size_t i = 0; i < values.size(); ++i) values[i] = softmax_slope(outputs[i], values[i], total, logarithm);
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

void mean_loss(Cpu, const CrossEntropy& problem, const Tensor& loss) {
  const LabelRule rule(problem);
  const std::span labels(problem.labels.data<int32_t>(), problem.labels.numel());
  std::vector<float> losses(labels.size());
  for_each_row(problem.logits, {}, [&](int64_t row, const std::vector<float>& logits) {
    const int32_t label = labels[row];
    if (rule.counts(label))
      losses[row] =
          rule.row_loss(summarize(logits), label, rule.is_class(label) ? logits[label] : NAN, sum_over(logits));
  });
  double counted = 0;
  for (const int32_t label : labels) counted += rule.weight_of_row(label);
  const double divisor = divisor_of(counted, problem.options.sum);
  *problem.row_weight.data<float>() = static_cast<float>(1 / divisor);
  *loss.data<float>() = static_cast<float>(std::accumulate(losses.begin(), losses.end(), 0.0) / divisor);
}

void loss_gradient(Cpu, const CrossEntropy& problem, const Tensor& dy, const Tensor& dx) {
  const LabelRule rule(problem);
  const int32_t* labels = problem.labels.data<int32_t>();
  const float factor = *dy.data<float>() * *problem.row_weight.data<float>();
  for_each_row(problem.logits, dx, [&](int64_t row, std::vector<float>& values) {
    const RowSummary summary = summarize(values);
    const float total = rule.total_target(labels[row], sum_over(values));
    for (int64_t i = 0; i < std::ssize(values); ++i)
      values[i] = factor * rule.logit_gradient(summary, total, values[i], i, labels[row]);
  });
}

void row_weights(Cpu, const LabelRule& rule, const Tensor& labels, const Tensor& out) {
  std::ranges::transform(std::span(labels.data<int32_t>(), labels.numel()), out.data<float>(),
                         [&](int32_t label) { return rule.weight_of_row(label); });
}

}  // namespace mezzo
