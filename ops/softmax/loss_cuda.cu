// Cross-entropy. A block takes a row, and keeps a long one in shared memory, so that the logits are read once.

#include <cuda_pipeline.h>

#include "mezzo/framework/runtime/overflow_flag.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/softmax/loss_kernels.h"

namespace mezzo {
namespace {

constexpr int kMaxThreads = 512;

template <class T>
struct LossRows {
  const T* logits;
  int64_t pitch;
  bool in_shared_memory;
  const int32_t* labels;
  LabelRule rule;
  bool checks;
  OverflowFlag flag;
  float* losses;
  const float* row_weight;
  const float* dy;
  T* dx;
};

// This thread's packs of a row, which no other thread touches.
template <class T, int N>
struct OwnLogits {
  template <class Work>
  __device__ __forceinline__ void each_pack(int64_t end, Work work) const {
#pragma unroll 2
    for (int64_t first = threadIdx.x * N; first < end; first += blockDim.x * N) work(first);
  }
  // Calls work(column, logit) for each class, and leaves its result in the pack; `done` then gets that.
  template <class Work, class Done>
  __device__ __forceinline__ void map(int64_t end, Work work, Done done) const {
    each_pack(end, [&](int64_t first) {
      Floats<N> values = widen(load_pack<N>(row + first));
      if (first + N <= classes) {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = work(first + i, values[i]);
      } else {
#pragma unroll
        for (int i = 0; i < N; ++i) values[i] = first + i < classes ? work(first + i, values[i]) : 0;
      }
      done(first, values);
    });
  }
  template <class Work>
  __device__ __forceinline__ void each(Work work) const {
    map(
        classes, [&](int64_t column, float logit) { return work(column, logit), 0.0F; },
        [](int64_t, const Floats<N>&) {});
  }

  const T* row;
  int64_t classes;
};

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 2) loss_rows_kernel(const __grid_constant__ LossRows<T> task) {
  extern __shared__ uint4 kept[];
  const LabelRule& rule = task.rule;
  OwnLogits<T, N> own{task.logits + blockIdx.x * task.pitch, rule.classes};
  await_inputs();
  if (task.in_shared_memory) {
    own.each_pack(task.pitch, [&](int64_t first) {
      for (int word = 0; word < static_cast<int>(N * sizeof(T) / 16); ++word)
        __pipeline_memcpy_async(kept + first * sizeof(T) / 16 + word,
                                reinterpret_cast<const uint4*>(own.row + first) + word, 16);
    });
    __pipeline_commit();
  }
  const int32_t label = task.labels[blockIdx.x];
  const float label_logit = rule.is_class(label) ? static_cast<float>(own.row[label]) : NAN;
  if (task.in_shared_memory) {
    __pipeline_wait_prior(0);
    own.row = reinterpret_cast<const T*>(kept);
  }

  const auto sum = [&](auto term) {
    float total = 0;
    own.each([&](int64_t column, float logit) { total += term(column, logit); });
    return block_reduce(total);
  };
  float maximum = -INFINITY;
  float tainted = 0;
  own.each([&](int64_t, float logit) {
    maximum = fmaxf(maximum, logit);
    tainted = fmaf(logit, 0, tainted);
  });
  maximum = block_reduce(maximum, [](float a, float b) { return fmaxf(a, b); });
  const RowSummary summary{maximum, sum([&](int64_t, float logit) { return __expf(logit - maximum); })};
  if (task.losses != nullptr) {
    const bool overflows = __syncthreads_or(task.checks && tainted != 0);
    const float loss = rule.row_loss(summary, label, label_logit, sum);
    if (threadIdx.x == 0) task.losses[blockIdx.x] = overflows ? NAN : rule.counts(label) ? loss : 0;
    task.flag.raise_if(overflows);
  }
  if (task.dx == nullptr) return;
  LabelRule::Slopes slopes = rule.slopes(summary, label, *task.dy * *task.row_weight, sum);
  const auto send_back = [&] {
    own.map(
        task.pitch, [&](int64_t column, float logit) { return slopes.at(__expf(logit - maximum), column); },
        [&](int64_t first, const Floats<N>& values) {
          store_pack(task.dx + blockIdx.x * task.pitch + first, narrow<T>(values));
        });
  };
  if (slopes.weights != nullptr || !slopes.counts) return send_back();
  slopes.weights = nullptr;  // the usual case gets a loop of its own
  slopes.counts = true;
  send_back();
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

}  // namespace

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
  with_channel_packs(problem.logits.view({rows, pitch}), [&]<class T, int N>(T, Int<N>) {
    // A short row stays in the first-level cache by itself.
    const int limit = cuda_context().shared_memory_per_block - 1024;
    const auto bytes = static_cast<int64_t>(pitch * sizeof(T));
    const bool keeps = N > 1 && bytes >= 8192 && bytes <= limit;
    if (keeps)
      check_cuda(cudaFuncSetAttribute(loss_rows_kernel<T, N>, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
                 "preparing a kernel");
    const int64_t threads = std::min<int64_t>(round_up(ceil_div(pitch, N), kWarpSize), kMaxThreads);
    launch(loss_rows_kernel<T, N>,
           {static_cast<unsigned>(rows), static_cast<unsigned>(threads), keeps ? static_cast<size_t>(bytes) : 0},
           LossRows<T>{problem.logits.data<T>(), pitch, keeps, labels, LabelRule(problem), problem.checks,
                       overflow_flag(device), data_or_null<float>(losses), problem.row_weight.data<float>(),
                       data_or_null<float>(results.dy), data_or_null<T>(results.dx)});
  });
  if (losses.defined()) take_mean(losses.data<float>());
}

}  // namespace mezzo
