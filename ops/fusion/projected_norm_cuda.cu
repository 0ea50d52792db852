// A projected norm's work on its small matrices, in FP32.

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/batch_norm/channel_rule.h"
#include "mezzo/ops/fusion/projected_norm.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

constexpr int kProjectionThreads = 512;

template <class T>
struct DeviceProjection {
  explicit DeviceProjection(const Projection& projection)
      : in(static_cast<int>(projection.task.geometry.in_channels)),
        out(static_cast<int>(projection.task.geometry.out_channels)),
        filters(projection.task.weight.data<T>()),
        means(projection.means.data<float>()),
        filtered_covariance(projection.filtered_covariance.data<float>()),
        coefficients(projection.task.coefficients.data<float>()) {}

  int in;
  int out;
  const T* filters;
  const float* means;
  float* filtered_covariance;
  const float* coefficients;
};

// By the whole block: N weighted sums of a matrix's rows. Thread j gets column j of each.
template <int N, class Element>
__device__ __forceinline__ Floats<N> weigh_rows(const Floats<N>* weights, const Element* matrix, int rows, int width) {
  constexpr int kPack = 16 / sizeof(Element);
  constexpr int kInFlight = 8;
  __shared__ Floats<kPack> of_thread[kProjectionThreads];
  const int lanes = width / kPack;
  const int slices = kProjectionThreads / lanes;
  const int slice = threadIdx.x / lanes;
  const int rounds = (rows + slices * kInFlight - 1) / (slices * kInFlight);
  const Element* own = matrix + threadIdx.x % lanes * kPack;
  Floats<kPack> sums[N] = {};
  for (int round = 0; round < rounds && slice < slices; ++round) {
    // Blocks start at different rows, or all would queue for the same lines of L2.
    const int first = (round + blockIdx.x) % rounds * kInFlight * slices + slice;
    uint4 words[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k)
      words[k] = *reinterpret_cast<const uint4*>(own + min(first + k * slices, rows - 1) * width);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const Floats<kPack> values = widen(load_pack<kPack>(reinterpret_cast<const Element*>(&words[k])));
      const Floats<N> by = first + k * slices < rows ? weights[first + k * slices] : Floats<N>{};
#pragma unroll
      for (int i = 0; i < N * kPack; ++i) sums[i / kPack][i % kPack] += by[i / kPack] * values[i % kPack];
    }
  }
  Floats<N> totals{};
#pragma unroll
  for (int n = 0; n < N; ++n) {
    __syncthreads();
    of_thread[threadIdx.x] = sums[n];
    __syncthreads();
#pragma unroll 4
    for (int i = 0; i < (threadIdx.x < width ? slices : 0); ++i)
      totals[n] += of_thread[i * lanes + threadIdx.x / kPack][threadIdx.x % kPack];
  }
  return totals;
}

template <class Number>
__device__ __forceinline__ Number warp_sum(Number value) {
  for (int step = kWarpSize / 2; step > 0; step /= 2) value += __shfl_xor_sync(kFullWarp, value, step);
  return value;
}

// A block takes this many filters, and ends with a warp for each.
constexpr int kFilters = 8;

template <class T>
__global__ void __launch_bounds__(kProjectionThreads)
    projected_statistics_kernel(DeviceProjection<T> of, const float* covariance, ChannelStatistics rule) {
  __shared__ Floats<kFilters> filters[kMaxProjectionIn];
  __shared__ float filtered[kFilters][kMaxProjectionIn];
  const int first = blockIdx.x * kFilters;
  const int own = threadIdx.x / kWarpSize;
  await_inputs();
  const ChannelStatistics::Channel channel = rule.load(first + own % kFilters);
  if (threadIdx.x < of.in) {
#pragma unroll
    for (int n = 0; n < kFilters; ++n) filters[threadIdx.x][n] = of.filters[(first + n) * of.in + threadIdx.x];
  }
  __syncthreads();
  const Floats<kFilters> sums = weigh_rows(filters, covariance, of.in, of.in);
  if (threadIdx.x < of.in) {
#pragma unroll
    for (int n = 0; n < kFilters; ++n)
      of.filtered_covariance[(first + n) * of.in + threadIdx.x] = filtered[n][threadIdx.x] = sums[n];
  }
  __syncthreads();
  if (own >= kFilters) return;
  Moments moments;
  for (int i = threadIdx.x % kWarpSize; i < of.in; i += kWarpSize) {
    const double weight = filters[i][own];
    moments = {moments.mean + weight * of.means[i], moments.variance + weight * filtered[own][i]};
  }
  moments = {warp_sum(moments.mean), warp_sum(moments.variance)};
  if (moments.variance < 0) moments.variance = 0;
  if (threadIdx.x % kWarpSize == 0) rule.use_batch(moments, channel);
}

// A warp takes a filter. `crossed` is g'X.
template <class T>
__global__ void projected_filter_gradient_kernel(DeviceProjection<T> of, const float* crossed,
                                                 const float* partial_sums, int parts, int part_size,
                                                 ChannelGradients rule, T* of_filters) {
  const int filter = (blockIdx.x * blockDim.x + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  const int first = filter * of.in;
  await_inputs();
  const double inverse_deviation = rule.inverse_deviations[filter];
  const float scale = of.coefficients[kScale * of.out + filter];
  TwoSums sums;
#pragma unroll 4
  for (int part = lane; part < parts; part += kWarpSize) sums.first += partial_sums[part * part_size + filter];
  sums.first = warp_sum(sums.first);
  const auto centred = [&](int i) { return crossed[first + i] - sums.first * of.means[i]; };
#pragma unroll 4
  for (int i = lane; i < of.in; i += kWarpSize) sums.second += centred(i) * static_cast<float>(of.filters[first + i]);
  sums.second = warp_sum(sums.second);
  if (lane == 0) rule.use(sums, inverse_deviation, filter);
  const double through_variance = sums.second * inverse_deviation * inverse_deviation;
#pragma unroll 4
  for (int i = lane; i < of.in; i += kWarpSize)
    of_filters[first + i] =
        static_cast<float>(scale * (centred(i) - through_variance * of.filtered_covariance[first + i]));
}

// A block takes two input channels. Each channel's weights are scaled into the middle of the type's range, as those for
// X follow the gradient's size. The offset is made of the rounded weights, so that large means cancel.
template <class T>
__global__ void __launch_bounds__(kProjectionThreads)
    projected_input_gradient_kernel(DeviceProjection<T> of, const float* terms, T* weights, float* coefficients) {
  constexpr int kPerThread = kMaxProjectionOut / kProjectionThreads;
  __shared__ Floats<2> through_variance[kMaxProjectionOut];
  const int first = blockIdx.x * 2;
  // This thread's rows, those for g and then one for X, with the mean of what each multiplies.
  Floats<2> rows[kPerThread + 1] = {};
  float means[kPerThread + 1] = {};
  await_inputs();
#pragma unroll
  for (int k = 0; k < kPerThread; ++k) {
    const int filter = k * kProjectionThreads + threadIdx.x;
    if (filter >= of.out) break;
    const Floats<2> two = widen(load_pack<2>(of.filters + filter * of.in + first));
    const float scale = of.coefficients[kScale * of.out + filter];
    const float term = terms[kThroughVariance * of.out + filter];
    rows[k] = {two[0] * scale, two[1] * scale};
    means[k] = terms[kThroughMean * of.out + filter];
    through_variance[filter] = {-rows[k][0] * term, -rows[k][1] * term};
  }
  if (threadIdx.x < of.in) means[kPerThread] = of.means[threadIdx.x];
  __syncthreads();
  rows[kPerThread] = weigh_rows(through_variance, of.filters, of.out, of.in);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    float largest = 0x1p-100F;
    for (const Floats<2>& row : rows) largest = fmaxf(largest, fabsf(row[i]));
    const int exponent =
        ilogbf(fminf(block_reduce(largest, [](float a, float b) { return fmaxf(a, b); }), 0x1p127F)) - 10;
    const float factor = ldexpf(1, -exponent);
    double offset = 0;
#pragma unroll
    for (int k = 0; k <= kPerThread; ++k) {
      rows[k][i] = static_cast<T>(rows[k][i] * factor);
      offset += static_cast<double>(rows[k][i]) * means[k];
    }
    offset = block_reduce(offset);
    if (threadIdx.x != 0) continue;
    coefficients[kMean * of.in + first + i] = static_cast<float>(offset);
    coefficients[kScale * of.in + first + i] = ldexpf(1, exponent);
    coefficients[kBias * of.in + first + i] = 0;
  }
#pragma unroll
  for (int k = 0; k <= kPerThread; ++k) {
    const int row = (k < kPerThread ? k * kProjectionThreads : of.out) + threadIdx.x;
    if (row < of.out + (k < kPerThread ? 0 : of.in)) store_pack(weights + row * of.in + first, narrow<T>(rows[k]));
  }
}

}  // namespace

void finish_projected_statistics(Cuda, const Projection& projection, const Tensor& covariance,
                                 const Statistics& statistics) {
  with_half_type(projection.task.dtype, [&]<class T>(T) {
    const DeviceProjection<T> of(projection);
    launch(projected_statistics_kernel<T>, {static_cast<unsigned>(of.out / kFilters), kProjectionThreads}, of,
           covariance.data<float>(), ChannelStatistics(statistics, projection.task.coefficients));
  });
}

Tensor projected_filter_gradient(Cuda, const Projection& projection, const Tensor& g, const GradientSums& sums) {
  const ConvTask& task = projection.task;
  const LinearShape shape{task.geometry.out_pixels(), task.geometry.in_channels, task.geometry.out_channels};
  const Tensor crossed = empty_like(projection.filtered_covariance);
  multiply_with_library(Cuda{}, shape.weight_gradient(), g, task.x, crossed);
  Tensor of_filters = empty_like(task.weight);
  with_half_type(task.dtype, [&]<class T>(T) {
    constexpr int kWarps = 4;
    const Tensor& parts = sums.partial_sums;
    launch(projected_filter_gradient_kernel<T>, {static_cast<unsigned>(shape.out / kWarps), kWarps * kWarpSize},
           DeviceProjection<T>(projection), crossed.data<float>(), parts.data<float>(), static_cast<int>(parts.size(0)),
           static_cast<int>(parts.size(1) * shape.out), ChannelGradients(sums), of_filters.data<T>());
  });
  return of_filters;
}

void prepare_projected_input_gradient(Cuda, const Projection& projection, const Tensor& terms, const ConvTask& task) {
  with_half_type(task.dtype, [&]<class T>(T) {
    const DeviceProjection<T> of(projection);
    launch(projected_input_gradient_kernel<T>, {static_cast<unsigned>(of.in / 2), kProjectionThreads}, of,
           terms.data<float>(), task.weight.data<T>(), task.coefficients.data<float>());
  });
}

}  // namespace mezzo
