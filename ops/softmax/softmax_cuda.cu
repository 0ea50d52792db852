#include "mezzo/ops/reduce/rows.cuh"
#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {
namespace {

__device__ float maximum_of(const Rows<>& x, int64_t row, float maximum) {
  x.along(row, [&](int64_t, float value) { maximum = fmaxf(maximum, value); });
  return block_reduce(maximum, [](float a, float b) { return fmaxf(a, b); });
}

__global__ void row_maxima_kernel(Rows<> x, float* out) {
  x.each([&](int64_t row) {
    const float maximum = maximum_of(x, row, 0x1p-126F);
    if (threadIdx.x == 0) out[row] = maximum;
  });
}

__device__ RowSummary summarize(const Rows<>& logits, int64_t row) {
  const float maximum = maximum_of(logits, row, -INFINITY);
  return {maximum, logits.sum(row, [&](int64_t, float logit) { return expf(logit - maximum); })};
}

__global__ void split_mask_kernel(Rows<> mask, MaskRule rule, DeviceElements bias, int64_t pitch,
                                  DeviceElements alive) {
  mask.each([&](int64_t row) {
    const int64_t source = row / rule.repeats;
    const bool any =
        mask.sum(source, [&](int64_t column, float value) { return rule.hides(row, column, value) ? 0 : 1; }) > 0;
    mask.along(source, [&](int64_t column, float value) {
      bias.set(row * pitch + column, rule.bias(row, column, value, any));
    });
    if (mask.width + threadIdx.x < pitch) bias.set(row * pitch + mask.width + threadIdx.x, 0);
    if (threadIdx.x == 0) alive.set(row, any ? 1 : 0);
  });
}

__global__ void softmax_kernel(Rows<> logits, float* out, bool logarithm) {
  logits.each([&](int64_t row) {
    const RowSummary summary = summarize(logits, row);
    logits.along(
        row, [&](int64_t column, float logit) { out[row * logits.width + column] = summary.output(logit, logarithm); });
  });
}

__global__ void softmax_gradient_kernel(Rows<> dy, const float* y, DeviceElements dx, bool logarithm) {
  dy.each([&](int64_t row) {
    const int64_t first = row * dy.width;
    const float total =
        dy.sum(row, [&](int64_t column, float value) { return softmax_term(y[first + column], value, logarithm); });
    dy.along(row, [&](int64_t column, float value) {
      dx.set(first + column, softmax_slope(y[first + column], value, total, logarithm));
    });
  });
}

__global__ void row_losses_kernel(Rows<> logits, const int32_t* labels, LabelRule rule, float* losses) {
  logits.each([&](int64_t row) {
    const int32_t label = labels[row];
    const float label_logit = rule.is_class(label) ? logits.elements.get(row * logits.width + label) : NAN;
    const float loss =
        rule.row_loss(summarize(logits, row), label, label_logit, [&](auto term) { return logits.sum(row, term); });
    if (threadIdx.x == 0) losses[row] = rule.counts(label) ? loss : 0;
  });
}

__global__ void mean_loss_kernel(const float* losses, const int32_t* labels, LabelRule rule, int64_t rows, bool sum,
                                 float* row_weight, float* loss) {
  await_inputs();
  double total = 0;
  double counted = 0;
  for_each_index(rows, [&](int64_t row) {
    total += losses[row];
    counted += rule.weight_of_row(labels[row]);
  });
  total = block_reduce(total);
  const double divisor = divisor_of(block_reduce(counted), sum);
  if (threadIdx.x != 0) return;
  *row_weight = static_cast<float>(1 / divisor);
  *loss = static_cast<float>(total / divisor);
}

__global__ void loss_gradient_kernel(Rows<> logits, const int32_t* labels, LabelRule rule, const float* row_weight,
                                     const float* dy, DeviceElements dx) {
  logits.each([&](int64_t row) {
    const RowSummary summary = summarize(logits, row);
    const float total = rule.total_target(labels[row], [&](auto term) { return logits.sum(row, term); });
    const float factor = *dy * *row_weight;
    logits.along(row, [&](int64_t column, float logit) {
      dx.set(row * logits.width + column, factor * rule.logit_gradient(summary, total, logit, column, labels[row]));
    });
  });
}

__global__ void row_weights_kernel(LabelRule rule, const int32_t* labels, int64_t rows, float* out) {
  await_inputs();
  for_each_index(rows, [&](int64_t row) { out[row] = rule.weight_of_row(labels[row]); });
}

}  // namespace

void softmax_rows(Cuda, const Tensor& logits, const Tensor& out, bool logarithm) {
  const Rows<> rows(logits);
  launch(softmax_kernel, rows.grid(), rows, out.data<float>(), logarithm);
}

void softmax_gradient(Cuda, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm) {
  const Rows<> rows(dy);
  launch(softmax_gradient_kernel, rows.grid(), rows, y.data<float>(), DeviceElements(dx), logarithm);
}

void row_weights(Cuda, const LabelRule& rule, const Tensor& labels, const Tensor& out) {
  launch(row_weights_kernel, grid_for(out.numel()), rule, labels.data<int32_t>(), out.numel(), out.data<float>());
}

void row_maxima(Cuda, const Tensor& x, const Tensor& out) {
  const Rows<> rows(x);
  launch(row_maxima_kernel, rows.grid(), rows, out.data<float>());
}

void split_mask(Cuda, const Tensor& mask, MaskRule rule, const SplitMask& split) {
  Rows<> rows(mask);
  rows.count *= rule.repeats;
  launch(split_mask_kernel, rows.grid(), rows, rule, DeviceElements(split.bias), split.bias.size(-1),
         DeviceElements(split.alive));
}

void mean_loss(Cuda, const CrossEntropy& problem, const Tensor& loss) {
  const Rows<> rows(problem.logits);
  const Tensor losses = Tensor::empty({rows.count}, DType::kFloat32, loss.device());
  const auto* labels = problem.labels.data<int32_t>();
  launch(row_losses_kernel, rows.grid(), rows, labels, LabelRule(problem), losses.data<float>());
  launch(mean_loss_kernel, {1}, losses.data<float>(), labels, LabelRule(problem), rows.count, problem.options.sum,
         problem.row_weight.data<float>(), loss.data<float>());
}

void loss_gradient(Cuda, const CrossEntropy& problem, const Tensor& dy, const Tensor& dx) {
  const Rows<> rows(problem.logits);
  launch(loss_gradient_kernel, rows.grid(), rows, problem.labels.data<int32_t>(), LabelRule(problem),
         problem.row_weight.data<float>(), dy.data<float>(), DeviceElements(dx));
}

}  // namespace mezzo
