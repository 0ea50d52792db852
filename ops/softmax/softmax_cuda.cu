#include "mezzo/ops/reduce/rows.cuh"
#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {
namespace {

template <int N>
__device__ float maximum_of(const Rows<N>& x, int64_t row, float maximum) {
  x.along(row, [&](int64_t, float value) { maximum = fmaxf(maximum, value); });
  return block_reduce(maximum, [](float a, float b) { return fmaxf(a, b); });
}

__global__ void row_maxima_kernel(Rows<> x, float* out) {
  x.each([&](int64_t row) {
    const float maximum = maximum_of(x, row, 0x1p-126F);
    if (threadIdx.x == 0) out[row] = maximum;
  });
}

template <int N>
__device__ RowSummary summarize(const Rows<N>& logits, int64_t row) {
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

template <int N>
__global__ void softmax_kernel(Rows<N> logits, float* out, bool logarithm) {
  logits.each([&](int64_t row) {
    const RowSummary summary = summarize(logits, row);
    logits.packs_along(row, [&](int64_t column, Floats<N> values) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = summary.output(values[i], logarithm);
      store_pack(out + row * logits.width + column, values);
    });
  });
}

template <int N>
__global__ void softmax_gradient_kernel(Rows<N> dy, const float* y, DeviceElements dx, bool logarithm) {
  dy.each([&](int64_t row) {
    const int64_t first = row * dy.width;
    float total = 0;
    dy.packs_along(row, [&](int64_t column, const Floats<N>& values) {
      const Floats<N> outputs = load_pack<N>(y + first + column);
#pragma unroll
      for (int i = 0; i < N; ++i) total += softmax_term(outputs[i], values[i], logarithm);
    });
    total = block_reduce(total);
    dy.packs_along(row, [&](int64_t column, Floats<N> values) {
      const Floats<N> outputs = load_pack<N>(y + first + column);
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = softmax_derivative(outputs[i], values[i], total, logarithm);
      dx.store(first + column, values);
    });
  });
}

// Calls work(rows). A thread takes at least eight elements, or a short row's block would mostly wait for itself.
template <class Work>
void with_rows(const Tensor& x, Work work) {
  const auto run = [&](auto rows) {
    Grid grid = rows.grid();
    grid.threads.x = std::min<int64_t>(round_up(ceil_div(rows.width, kPackSize), kWarpSize), kBlockThreads);
    work(rows, grid);
  };
  x.size(-1) % kPackSize == 0 ? run(Rows<kPackSize>(x)) : run(Rows<>(x));
}

}  // namespace

void softmax_rows(Cuda, const Tensor& logits, const Tensor& out, bool logarithm) {
  with_rows(logits, [&]<int N>(Rows<N> rows, Grid grid) {
    launch(softmax_kernel<N>, grid, rows, out.data<float>(), logarithm);
  });
}

void softmax_gradient(Cuda, const Tensor& y, const Tensor& dy, const Tensor& dx, bool logarithm) {
  with_rows(dy, [&]<int N>(Rows<N> rows, Grid grid) {
    launch(softmax_gradient_kernel<N>, grid, rows, y.data<float>(), DeviceElements(dx), logarithm);
  });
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
