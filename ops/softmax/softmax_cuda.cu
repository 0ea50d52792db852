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

}  // namespace

void softmax_rows(Cuda, const Tensor& logits, const Tensor& out, bool logarithm) {
  const Rows<> rows(logits);
  launch(softmax_kernel, rows.grid(), rows, out.data<float>(), logarithm);
}

void softmax_gradient(Cuda, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm) {
  const Rows<> rows(dy);
  launch(softmax_gradient_kernel, rows.grid(), rows, y.data<float>(), DeviceElements(dx), logarithm);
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

}  // namespace mezzo
