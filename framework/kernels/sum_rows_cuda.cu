#include <bit>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {
namespace {

// A block's threads are `levels` rows of `lanes` packs of columns. Each slice of the rows has a row of `out`.
struct RowSumJob {
  DeviceElements x;
  const float* floats;  // x, if it is FP32: with no branch on the type, several loads are in flight
  DeviceElements out;
  int64_t rows;
  int64_t width;
  int64_t pitch;
  int64_t first_column;
  float factor;
  unsigned lanes;
  unsigned levels;
  unsigned blocks_across;
  unsigned slices;
  unsigned blocks;
};

template <int kJobs>
struct RowSumJobs {
  RowSumJob at[kJobs];
};
constexpr int kMostRowSums = 32;

// Sums are FP32 and round once, as they are stored.
template <int N, int kJobs>
__global__ void sum_rows_kernel(const __grid_constant__ RowSumJobs<kJobs> jobs) {
  __shared__ Floats<N> of_thread[kBlockThreads];
  unsigned block = blockIdx.x;
  int which = 0;
  while (which + 1 < kJobs && block >= jobs.at[which].blocks) block -= jobs.at[which++].blocks;
  const RowSumJob& job = jobs.at[which];
  const unsigned level = threadIdx.x / job.lanes;
  const int64_t column = (int64_t{block % job.blocks_across} * job.lanes + threadIdx.x % job.lanes) * N;
  const unsigned out_row = block / job.blocks_across;
  int64_t start = out_row / job.slices * job.rows * job.pitch + job.first_column + column;
  Floats<N> total{};
  const auto add = [&](const Floats<N>& values) {
    for (int i = 0; i < N; ++i) total[i] += values[i];
  };
  int64_t first_row = out_row % job.slices * job.levels + level;
  // Or the divisions would come after the wait.
  asm volatile("" : "+l"(start), "+l"(first_row));
  await_inputs();
  const auto add_rows = [&](auto load) {
    constexpr int kInFlight = 4;
    const int64_t step = job.slices * job.levels;
    for (int64_t row = first_row; row < job.rows; row += kInFlight * step) {
      Floats<N> loaded[kInFlight] = {};
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        if (row + k * step < job.rows) loaded[k] = load(start + (row + k * step) * job.pitch);
      }
#pragma unroll
      for (const Floats<N>& values : loaded) add(values);
    }
  };
  if (column < job.width && level < job.levels) {
    if (job.floats != nullptr) {
      add_rows([&](int64_t offset) { return load_pack<N>(job.floats + offset); });
    } else {
      add_rows([&](int64_t offset) { return job.x.template load<N>(offset); });
    }
  }
  for (unsigned half = job.levels / 2; half > 0; half /= 2) {
    if (level >= half && level < 2 * half) of_thread[threadIdx.x] = total;
    __syncthreads();
    if (level < half) add(of_thread[threadIdx.x + half * job.lanes]);
  }
  if (level != 0 || column >= job.width) return;
  for (int i = 0; i < N; ++i) total[i] *= job.factor;
  job.out.store(out_row * job.width + column, total);
}

// If its rows are too many for one round, it adds the second to `next`.
RowSumJob job_for(const RowSum& sum, int pack, std::vector<RowSum>& next) {
  constexpr int64_t kRowsPerThread = 32;
  const int64_t width = sum.width();
  const int64_t rows = sum.rows();
  // Many rows of a small result would leave few blocks a long walk each.
  const int64_t most_lanes = rows <= 64 ? 32 : rows <= 1024 && sum.out.numel() <= 1024 ? 2 : 8;
  const auto lanes = static_cast<unsigned>(std::min<uint64_t>(std::bit_ceil<uint64_t>(width / pack), most_lanes));
  const auto levels = static_cast<unsigned>(std::min<uint64_t>(kBlockThreads / lanes, std::bit_ceil<uint64_t>(rows)));
  const int64_t slices = std::min<int64_t>(ceil_div(rows, levels * kRowsPerThread), 1024);
  const int64_t across = ceil_div(width / pack, lanes);
  require(sum.groups * slices * across < int64_t{1} << 31, "a result of {} sums is too large", sum.out.numel());
  if (slices > 1)
    next.push_back(
        {Tensor::empty({sum.groups, slices, width}, DType::kFloat32, sum.x.device()), sum.out, sum.factor, sum.groups});
  return {DeviceElements(sum.x),
          sum.x.dtype() == DType::kFloat32 ? sum.x.data<float>() : nullptr,
          DeviceElements(slices == 1 ? sum.out : next.back().x),
          rows,
          width,
          sum.terms * width,
          sum.term * width,
          slices == 1 ? sum.factor : 1.0F,
          lanes,
          levels,
          static_cast<unsigned>(across),
          static_cast<unsigned>(slices),
          static_cast<unsigned>(sum.groups * slices * across)};
}

template <int N, int kJobs>
void launch_row_sums(const std::vector<RowSum>& sums, std::vector<RowSum>& next) {
  RowSumJobs<kJobs> jobs{};
  int count = 0;
  unsigned blocks = 0;
  unsigned threads = 0;
  for (const RowSum& sum : sums) {
    if ((sum.width() % 4 == 0) == (N == 4)) {
      const RowSumJob& job = jobs.at[count++] = job_for(sum, N, next);
      blocks += job.blocks;
      threads = std::max(threads, job.lanes * job.levels);
    }
    if (count < kJobs && (count == 0 || &sum != &sums.back())) continue;
    launch(sum_rows_kernel<N, kJobs>, {blocks, threads}, jobs);
    count = 0, blocks = threads = 0;
  }
}

}  // namespace

void sum_rows(Cuda cuda, const std::vector<RowSum>& sums) {
  std::vector<RowSum> next;
  (sums.size() == 1 ? launch_row_sums<4, 1> : launch_row_sums<4, kMostRowSums>)(sums, next);
  launch_row_sums<1, kMostRowSums>(sums, next);
  if (!next.empty()) sum_rows(cuda, next);
}

}  // namespace mezzo
