// Cross-entropy. A block takes a row, and keeps a long one in shared memory, so that the logits are read once.
// What does not fit there is read again from L2.

#include <cuda_pipeline.h>

#include <cfloat>

#include "mezzo/framework/kernels/quick_math.cuh"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/fp8_cast.cuh"
#include "mezzo/ops/softmax/loss_kernels.h"

namespace mezzo {
namespace {

constexpr int kMaxThreads = 1024;

template <class T>
struct LossRows {
  const T* logits;
  int pitch;
  int kept;  // so many of each row's first logits go to shared memory
  const int32_t* labels;
  LabelRule rule;
  bool checks;
  OverflowFlag flag;
  float* losses;
  const float* row_weight;
  const float* dy;
  T* dx;
  float* inverse_scale;
};

// This thread's packs of a row, which no other thread touches.
template <class T, int N>
struct OwnLogits {
  // Calls work(first, logits) for each pack that ends by `end`. Returns where the next one starts.
  template <class Work>
  __device__ __forceinline__ int each_pack(int end, Work work) const {
    int first = threadIdx.x * N;
#pragma unroll 2
    for (; first + N <= min(kept, end); first += blockDim.x * N) work(first, widen(load_pack<N>(start + first)));
#pragma unroll 2
    for (; first + N <= end; first += blockDim.x * N) work(first, widen(load_pack<N>(row + first)));
    return first;
  }

  // Calls work(first, logits) for the classes: with whole packs, and then with single ones.
  template <class Work>
  __device__ __forceinline__ void each(Work work) const {
    int column = each_pack(classes, work);
#pragma unroll 1
    for (; column < classes; ++column) work(column, Floats<1>{static_cast<float>(row[column])});
  }

  const T* row;
  const T* start;  // the copy of its first `kept`
  int kept;
  int classes;
};

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 1) loss_rows_kernel(const __grid_constant__ LossRows<T> task) {
  extern __shared__ uint4 kept[];
  const LabelRule& rule = task.rule;
  const int64_t start = int64_t{blockIdx.x} * task.pitch;
  const OwnLogits<T, N> own{task.logits + start, reinterpret_cast<const T*>(kept), task.kept,
                            static_cast<int>(rule.classes)};
  await_inputs();
  const auto fetch = [&](int first) {
    if (first < task.kept) {
      for (int word = 0; word < static_cast<int>(N * sizeof(T) / 16); ++word)
        __pipeline_memcpy_async(kept + first / N * (N * sizeof(T) / 16) + word,
                                reinterpret_cast<const uint4*>(own.row + first) + word, 16);
    } else if (task.kept > 0 && first < task.pitch) {
      prefetch_line(own.row + first);
    }
    __pipeline_commit();
  };
  constexpr int kAhead = 6;
  for (int pack = 0; pack < kAhead; ++pack) fetch((pack * blockDim.x + threadIdx.x) * N);
  const int32_t label = task.labels[blockIdx.x];
  const float label_logit = rule.is_class(label) ? static_cast<float>(own.row[label]) : NAN;

  // An online softmax, so that the exponentials run while later packs arrive. It starts finite for masked classes.
  float maximum = -FLT_MAX;
  float total = 0;
  float tainted = 0;
  const auto exponential = [&](float logit) { return quick_exp2((logit - maximum) * kLog2E); };
  const auto raise_maximum = [&](float to) {
    const float earlier = maximum;
    maximum = to;
    total *= exponential(earlier);
  };
  __pipeline_wait_prior(kAhead - 1);
  own.each([&]<int kCount>(int first, const Floats<kCount>& logits) {
    if (kCount == N) fetch(first + kAhead * blockDim.x * N);
    float largest = maximum;
#pragma unroll
    for (const float logit : logits.at) largest = fmaxf(largest, logit), tainted = fmaf(logit, 0, tainted);
    raise_maximum(largest);
#pragma unroll
    for (const float logit : logits.at) total += exponential(logit);
    __pipeline_wait_prior(kAhead - 1);
  });
  __pipeline_wait_prior(0);
  raise_maximum(block_reduce(maximum, [](float a, float b) { return fmaxf(a, b); }));
  const RowSummary summary{maximum, block_reduce(total)};

  const auto sum = [&](auto term) {
    float terms = 0;
    own.each([&]<int kCount>(int first, const Floats<kCount>& logits) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) terms += term(first + i, logits[i]);
    });
    return block_reduce(terms);
  };
  if (task.losses != nullptr) {
    const bool overflows = __syncthreads_or(task.checks && tainted != 0);
    const float loss = rule.row_loss(summary, label, label_logit, sum);
    if (threadIdx.x == 0) task.losses[blockIdx.x] = overflows ? NAN : rule.counts(label) ? loss : 0;
    task.flag.raise_if(overflows);
  }
  if (task.dx == nullptr) return;
  const LabelRule::Derivatives slopes = rule.slopes(summary, label, *task.dy * *task.row_weight, sum);
  const float gain = slopes.factor * slopes.gain;
  const float shift = -slopes.factor * slopes.of_others;
  const float bound = fabsf(*task.dy * *task.row_weight);
  const float scale = e5m2().scale_for(fminf(fmaxf(bound, 0x1p-24F), 0x1p16F));
  if (task.inverse_scale != nullptr && blockIdx.x == 0 && threadIdx.x == 0) *task.inverse_scale = 1 / scale;
  const int plain_end = slopes.counts && slopes.weights == nullptr ? own.classes : 0;
  own.each_pack(task.pitch, [&](int first, Floats<N> values) {
    if (first + N <= plain_end && static_cast<unsigned>(label - first) >= N) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = fmaf(exponential(values[i]), gain, shift);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        values[i] = first + i < own.classes ? slopes.at(exponential(values[i]), first + i) : 0;
    }
    if constexpr (std::is_same_v<Pack<T, N>, Halves>) {
      if (task.inverse_scale != nullptr) {
        reinterpret_cast<uint2*>(task.dx + start)[first / N] =
            encode_scaled(without_inf(narrow<T>(values)), scale, false);
        return;
      }
    }
    store_pack(task.dx + start + first, narrow<T>(values));
  });
}

// With no losses, it finds the rows' weight alone.
__global__ void mean_loss_kernel(const float* losses, const int32_t* labels, LabelRule rule, int64_t rows, bool sum,
                                 float* row_weight, float* loss) {
  await_inputs();
  double total = 0;
  double counted = 0;
  for_each_index(rows, [&](int64_t row) {
    total += losses != nullptr ? losses[row] : 0;
    counted += rule.weight_of_row(labels[row]);
  });
  total = block_reduce(total);
  const double divisor = divisor_of(block_reduce(counted), sum);
  if (threadIdx.x != 0) return;
  *row_weight = static_cast<float>(1 / divisor);
  *loss = static_cast<float>(total / divisor);
}

__global__ void row_weights_kernel(LabelRule rule, const int32_t* labels, int64_t rows, float* out) {
  await_inputs();
  for_each_index(rows, [&](int64_t row) { out[row] = rule.weight_of_row(labels[row]); });
}

int most_kept_bytes() { return (cuda_context().shared_memory_per_block - 1024) / 32 * 32; }

// A short row stays in the first-level cache by itself.
int64_t kept_bytes(int64_t bytes_of_row) {
  return bytes_of_row >= 8192 ? std::min<int64_t>(bytes_of_row, most_kept_bytes()) : 0;
}

}  // namespace

// The logits that the bytes replace must be in shared memory by then.
bool can_cast_in_place(Cuda, const CrossEntropy& problem) {
  const int64_t pitch = problem.pitch();
  return problem.logits.dtype() == DType::kFloat16 && !problem.class_weights.defined() && pitch % kFp8Multiple == 0 &&
         kept_bytes(2 * pitch) >= pitch;
}

void row_weights(Cuda, const LabelRule& rule, const Tensor& labels, const Tensor& out) {
  launch(row_weights_kernel, grid_for(out.numel()), rule, labels.data<int32_t>(), out.numel(), out.data<float>());
}

void run_cross_entropy(Cuda, const CrossEntropy& problem, const LossResults& results) {
  const int64_t rows = problem.rows();
  const int64_t pitch = problem.pitch();
  const Device device = problem.logits.device();
  const Tensor losses = results.loss.defined() ? Tensor::empty({rows}, DType::kFloat32, device) : Tensor();
  const auto* labels = problem.labels.data<int32_t>();
  const auto take_mean = [&](const float* of) {
    launch(mean_loss_kernel, {1, rows > 2048 ? 1024U : kBlockThreads}, of, labels, LabelRule(problem), rows,
           problem.options.sum, problem.row_weight.data<float>(), results.loss.data<float>());
  };
  if (losses.defined() && results.dx.defined()) take_mean(nullptr);
  with_channel_packs(problem.logits.alias({rows, pitch}), [&]<class T, int N>(T, Int<N>) {
    const int limit = most_kept_bytes();
    const int64_t kept = N > 1 ? kept_bytes(static_cast<int64_t>(pitch * sizeof(T))) : 0;
    if (kept > 0) allow_shared_memory(loss_rows_kernel<T, N>, limit);
    // Of many short rows, more are in flight if each has few threads.
    const int64_t packs_each = rows >= 8L * cuda_context().sm_count ? 8 : 1;
    const int64_t threads = std::min<int64_t>(round_up(ceil_div(pitch, N * packs_each), kWarpSize),
                                              2 * kept > limit ? kMaxThreads : kMaxThreads / 2);
    launch(loss_rows_kernel<T, N>,
           {static_cast<unsigned>(rows), static_cast<unsigned>(threads), static_cast<size_t>(kept)},
           LossRows<T>{problem.logits.data<T>(), static_cast<int>(pitch), static_cast<int>(kept / sizeof(T)), labels,
                       LabelRule(problem), problem.checks, overflow_flag(device), data_or_null<float>(losses),
                       problem.row_weight.data<float>(), data_or_null<float>(results.dy), data_or_null<T>(results.dx),
                       data_or_null<float>(results.inverse_scale)});
  });
  if (losses.defined()) take_mean(losses.data<float>());
}

}  // namespace mezzo
