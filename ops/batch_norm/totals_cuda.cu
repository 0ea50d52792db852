// The kernels that turn partial sums into each channel's coefficients. They add in double.

#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/batch_norm/channel_rule.h"

namespace mezzo {
namespace {

// A block takes 32 bytes of each part: threadIdx.x picks the channel, and threadIdx.y the parts.
constexpr int kChannels = 8;
constexpr int kLanes = 64;

Grid grid_for_channels(int64_t channels) {
  return {static_cast<unsigned>(ceil_div(channels, kChannels)), dim3(kChannels, kLanes)};
}

__device__ int64_t own_channel() { return int64_t{blockIdx.x} * kChannels + threadIdx.x; }

// Every thread gets its channel's total.
__device__ TwoSums add_lanes(TwoSums sums) {
  constexpr int kLanesPerWarp = kWarpSize / kChannels;
  __shared__ double2 of_warp[kLanes / kLanesPerWarp][kChannels];
  const auto add_within_warp = [&] {
    for (int step = kChannels; step < kWarpSize; step *= 2) {
      sums.first += __shfl_xor_sync(kFullWarp, sums.first, step);
      sums.second += __shfl_xor_sync(kFullWarp, sums.second, step);
    }
  };
  add_within_warp();
  if (threadIdx.y % kLanesPerWarp == 0) of_warp[threadIdx.y / kLanesPerWarp][threadIdx.x] = {sums.first, sums.second};
  __syncthreads();
  sums = {};
#pragma unroll
  for (int warp = 0; warp < kLanes / kLanesPerWarp; warp += kLanesPerWarp) {
    const double2 part = of_warp[warp + threadIdx.y % kLanesPerWarp][threadIdx.x];
    sums = {sums.first + part.x, sums.second + part.y};
  }
  add_within_warp();
  return sums;
}

__device__ TwoSums add_parts(const float* partial_sums, int parts, int64_t channels, int64_t channel) {
  constexpr int kInFlight = 4;
  TwoSums sums;
  for (int first = threadIdx.y; first < parts && channel < channels; first += kInFlight * kLanes) {
    float2 loaded[kInFlight] = {};
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const float* part = partial_sums + (first + k * kLanes) * 2 * channels + channel;
      if (first + k * kLanes < parts) loaded[k] = {part[0], part[channels]};
    }
#pragma unroll
    for (const float2& part : loaded) sums = {sums.first + part.x, sums.second + part.y};
  }
  return add_lanes(sums);
}

__global__ void __launch_bounds__(kChannels* kLanes)
    batch_statistics_kernel(ChannelStatistics rule, const float* partial_sums, int parts, DeviceElements x) {
  const int64_t channel = own_channel();
  // These have left L2 since the last step, and can come back while the kernel before this one still runs.
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    for (const float* vector :
         std::initializer_list<const float*>{rule.weight, rule.bias, rule.running_mean, rule.running_variance}) {
      if (vector != nullptr) prefetch_line(vector + channel);
    }
  }
  await_inputs();
  const ChannelStatistics::Channel own = rule.load(min(channel, rule.channels - 1));
  const int64_t column = channel - (rule.channels - rule.measured);
  // A branch around the sums would have the loads above waited for before theirs begin.
  const bool is_known = column < 0;
  Moments moments = rule.moments_from(add_parts(partial_sums, is_known ? 0 : parts, rule.measured, column));
  if (is_known) moments = rule.kept_moments[channel];
  const bool again = !is_known && channel < rule.channels && needs_second_look(moments);
  if (__syncthreads_or(again)) {
    TwoSums sums;
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < (again ? rule.rows : 0); row += kLanes) {
      const double offset = x.get(row * rule.measured + column) - moments.mean;
      sums = {sums.first + offset, sums.second + offset * offset};
    }
    sums = add_lanes(sums);
    if (again) moments = rule.moments_from(sums, moments.mean);
  }
  if (threadIdx.y == 0 && channel < rule.channels) rule.use_batch(moments, own);
}

__global__ void running_statistics_kernel(ChannelStatistics rule) {
  await_inputs();
  for_each_index(rule.channels, [&](int64_t channel) { rule.use_running(rule.load(channel)); });
}

__global__ void __launch_bounds__(kChannels* kLanes)
    gradient_totals_kernel(ChannelGradients rule, const float* partial_sums, int parts) {
  if (threadIdx.x == 0 && threadIdx.y == 0) prefetch_line(rule.inverse_deviations + own_channel());
  await_inputs();
  const float inverse_deviation = rule.inverse_deviations[min(own_channel(), rule.channels - 1)];
  const TwoSums sums = add_parts(partial_sums, parts, rule.channels, own_channel());
  if (threadIdx.y == 0 && own_channel() < rule.channels) rule.use(sums, inverse_deviation, own_channel());
}

}  // namespace

Tensor finish_statistics(Cuda, const Statistics& statistics) {
  const auto& [x, partial_sums] = statistics.x;
  Tensor coefficients = Tensor::empty({kCoefficientRows, statistics.weight.numel()}, DType::kFloat32, x.device());
  const ChannelStatistics rule(statistics, coefficients);
  if (partial_sums.defined()) {
    const Scoped<WorkWatcher*> uncounted(thread_context().watcher, nullptr);  // x is seldom read
    launch(batch_statistics_kernel, grid_for_channels(rule.channels), rule, partial_sums.data<float>(),
           static_cast<int>(partial_sums.size(0)), DeviceElements(x));
  } else {
    launch(running_statistics_kernel, grid_for(rule.channels), rule);
  }
  return coefficients;
}

void finish_gradient_sums(Cuda, const GradientSums& sums) {
  const ChannelGradients rule(sums);
  launch(gradient_totals_kernel, grid_for_channels(rule.channels), rule, sums.partial_sums.data<float>(),
         static_cast<int>(sums.partial_sums.size(0)));
}

}  // namespace mezzo
