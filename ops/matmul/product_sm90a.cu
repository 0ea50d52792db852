// A product with an activation, or with its slope, on the way out. One warp loads, and two groups take tiles in turn,
// so that each one's elementwise work runs beside the other's products. The product rounds before the activation sees
// it.

#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/matmul/bulk_copy.cuh"
#include "mezzo/ops/matmul/product.h"

namespace mezzo {
namespace {

constexpr int kSide = 2 * kTileSide;
constexpr int kStages = 5;
constexpr int kStageBytes = 4 * kTileBytes;
// A warp passes its 32 rows of a tile through shared memory, to hold them as packs.
constexpr int kWarpRows = 32;
constexpr int kWarpBytes = kWarpRows * kSide * 2;
constexpr int kBarriersAt = kStages * kStageBytes + 8 * kWarpBytes;
constexpr int kSharedBytes = kSwizzleBytes + kBarriersAt + 2 * kStages * 8;

template <class T>
struct Problem {
  CUtensorMap a;
  CUtensorMap b;
  int rows;
  int columns;
  int steps;  // along the inner dimension
  int blocks_together;
  Op activation;
  const T* bias;
  T* x;
  T* activated;
  T* gated;
  float* partial_sums;
  OverflowFlag flag;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The tiles of this block, and the ring of stages that their operands pass through.
struct Pipeline {
  __device__ Pipeline(uint32_t shared, int rows, int columns, int blocks_together)
      : start(shared), together(blocks_together), rank(blockIdx.x % together), across((columns + kSide - 1) / kSide) {
    const int all = across * ((rows + kSide * together - 1) / (kSide * together));
    const int clusters = gridDim.x / together;
    tiles = (all - static_cast<int>(blockIdx.x) / together + clusters - 1) / clusters;
  }

  __device__ int2 corner_of(int tile) const {
    const int index = blockIdx.x / together + tile * (gridDim.x / together);
    return {index % across * kSide, (index / across * together + rank) * kSide};
  }
  __device__ uint32_t stage(int index) const { return start + index * kStageBytes; }
  __device__ Barrier filled(int index) const { return {start + kBarriersAt + index * 8}; }
  __device__ Barrier emptied(int index) const { return filled(kStages + index); }

  uint32_t start;
  int together;
  int rank;
  int across;
  int tiles;
};

template <class T, bool kBackward>
__device__ void load_tiles(const Problem<T>& problem, const Pipeline& pipeline) {
  for (int tile = 0, index = 0, parity = 1; tile < pipeline.tiles; ++tile) {
    const int2 corner = pipeline.corner_of(tile);
    for (int step = 0; step < problem.steps; ++step) {
      pipeline.emptied(index).await(parity);
      const Barrier filled = pipeline.filled(index);
      filled.arrive_and_announce(kStageBytes);
      copy_tile(pipeline.stage(index), problem.a, corner.y, step * kTileSide, filled);
      for (int half = pipeline.rank; half < 2; half += pipeline.together) {
        const int column = corner.x + half * kTileSide;
        copy_tile(pipeline.stage(index) + (2 + half) * kTileBytes, problem.b, kBackward ? step * kTileSide : column,
                  kBackward ? column : step * kTileSide, filled, pipeline.together == 2);
      }
      if (++index == kStages) index = 0, parity ^= 1;
    }
  }
}

template <class T, bool kBackward>
__device__ __forceinline__ void multiply_tile(const Problem<T>& problem, const Pipeline& pipeline, int tile, int group,
                                              ProductSums& upper, ProductSums& lower) {
  const int lane = threadIdx.x % kWarpSize;
  const auto release = [&](int index) {
    if (lane < pipeline.together) pipeline.emptied(index).arrive_in(lane);
  };
  if (tile > 0) await_turn(group);
  int index = tile * problem.steps % kStages;
  int parity = tile * problem.steps / kStages & 1;
  int previous = 0;
  for (int step = 0; step < problem.steps; ++step) {
    pipeline.filled(index).await(parity);
    const uint32_t stage = pipeline.stage(index);
    const SharedOperand<kBackward> b{stage + 2 * kTileBytes};
    begin_products();
    start_product<T>(upper, SharedOperand<false>{stage}, b, step > 0);
    start_product<T>(lower, SharedOperand<false>{stage + kTileBytes}, b, step > 0);
    end_products();
    finish_products<1>();
    if (step > 0) release(previous);
    previous = index;
    if (++index == kStages) index = 0, parity ^= 1;
  }
  if (tile + 1 < pipeline.tiles) give_turn(1 - group);
  finish_products();
  pin(upper);
  pin(lower);
  release(previous);
}

__device__ __forceinline__ int staged_place(int row, int piece) { return row * kSide * 2 + (piece ^ (row & 7)) * 16; }

// This thread's two of each 8 columns.
using Biases = uint32_t[kSide / 8];

template <class T, bool kAddsBias>
__device__ __forceinline__ void stage_sums(const ProductSums& sums, const Biases& biases, uint32_t to) {
  const int lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int square = 0; square < kSide / 16; ++square) {
    Eight values;
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) {
      values[i] = sums[square * kPackSize + i];
      if constexpr (kAddsBias)
        values[i] += widen(reinterpret_cast<const Pack<T, 2>&>(biases[2 * square + i / 4]))[i % 2];
    }
    const Pack<T, kPackSize> rounded = narrow<T>(values);
    store_square<false>(to + staged_place(lane % 16, 2 * square + lane / 16), reinterpret_cast<const uint4&>(rounded));
  }
}

// This thread's 16 packs of a tile, all in one column, four at a time.
template <class T, bool kBackward>
class TileEnd {
  static constexpr int kAtOnce = 4;

 public:
  __device__ __forceinline__ TileEnd(const Problem<T>& problem, int2 corner)
      : problem_(problem),
        column_(corner.x + threadIdx.x % 16 * kPackSize),
        top_(corner.y + thread_in_group() / kWarpSize * 16 + threadIdx.x % kWarpSize / 16) {
    if constexpr (kBackward) {
      const int row = corner.y + thread_in_group();
      for (int half = 0; half < 2; ++half) {
        const int column = corner.x + half * kTileSide;
        if (row < problem.rows && column < problem.columns)
          prefetch_line(problem.x + int64_t{row} * problem.columns + column);
      }
    }
  }

  __device__ __forceinline__ void fetch(int round) {
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (const int row = row_of(round, k); kBackward && is_inside(row))
        next_[k] = *reinterpret_cast<const uint4*>(problem_.x + offset_of(row));
    }
  }

  template <class Function>
  __device__ __forceinline__ void finish(uint32_t staged, int part, Function function) {
    Eight sums{};
#pragma unroll 1
    for (int round = 0; round < kWarpRows / 2 / kAtOnce; ++round) {
      uint4 inputs[kAtOnce];
      uint4 products[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        products[k] = load_shared(
            staged + staged_place((round * kAtOnce + k) * 2 + threadIdx.x % kWarpSize / 16, threadIdx.x % 16));
        inputs[k] = kBackward ? next_[k] : products[k];
      }
      if (round + 1 < kWarpRows / 2 / kAtOnce) fetch(round + 1);
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const int row = row_of(round, k);
        const int64_t offset = offset_of(row);
        Eight x = widen(reinterpret_cast<const Pack<T, kPackSize>&>(inputs[k]));
        Eight g = widen(reinterpret_cast<const Pack<T, kPackSize>&>(products[k]));
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) {
          if (!kBackward) sums[i] = fmaf(x[i], 0, sums[i]);
          g[i] *= function(x[i]);
        }
        const Pack<T, kPackSize> activated = narrow<T>(x);
        if constexpr (kBackward) {
          const Pack<T, kPackSize> gated = narrow<T>(g);
          g = widen(gated);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += g[i];
          if (is_inside(row)) store_pack(problem_.gated + offset, gated);
        } else if (is_inside(row)) {
          *reinterpret_cast<uint4*>(problem_.x + offset) = products[k];
        }
        if (is_inside(row) && problem_.activated != nullptr) store_pack(problem_.activated + offset, activated);
      }
    }
    if constexpr (kBackward) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += __shfl_xor_sync(kFullWarp, sums[i], 16);
      if (threadIdx.x % kWarpSize < 16 && column_ < problem_.columns)
        store_pack(problem_.partial_sums + int64_t{part} * problem_.columns + column_, sums);
    } else {
      problem_.flag.raise_if(!are_finite(sums));
    }
  }

 private:
  __device__ __forceinline__ int row_of(int round, int k) const {
    return top_ + round / 2 * kTileSide + round % 2 * 8 + 2 * k;
  }
  __device__ __forceinline__ bool is_inside(int row) const { return row < problem_.rows && column_ < problem_.columns; }
  __device__ __forceinline__ int64_t offset_of(int row) const { return int64_t{row} * problem_.columns + column_; }

  const Problem<T>& problem_;
  int column_;
  int top_;
  uint4 next_[kAtOnce] = {};  // as words, or the compiler would take each load apart at once
};

template <class T, bool kBackward>
__device__ __forceinline__ void take_tiles(const Problem<T>& problem, const Pipeline& pipeline, int group) {
  const uint32_t own = pipeline.start + kStages * kStageBytes + threadIdx.x / kWarpSize * kWarpBytes;
  for (int tile = group; tile < pipeline.tiles; tile += 2) {
    const int2 corner = pipeline.corner_of(tile);
    TileEnd<T, kBackward> end(problem, corner);
    end.fetch(0);
    Biases biases = {};
    if (!kBackward && problem.bias != nullptr) {
      const int first = corner.x + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < kSide / 8; ++j)
        biases[j] = reinterpret_cast<const uint32_t*>(problem.bias)[min(first + j * 8, problem.columns - 2) >> 1];
    }
    ProductSums upper;
    ProductSums lower;
    multiply_tile<T, kBackward>(problem, pipeline, tile, group, upper, lower);
    stage_sums<T, !kBackward>(upper, biases, own);
    stage_sums<T, !kBackward>(lower, biases, own + kWarpBytes / 2);
    __syncwarp();
    const int part = corner.y / kWarpRows + thread_in_group() / kWarpSize;
    if (!kBackward && problem.activated == nullptr) {
      end.finish(own, part, [](float&) { return 1.0F; });
    } else {
      with_activation(problem.activation, [&](auto function) { end.finish(own, part, function); });
    }
    __syncwarp();
  }
}

#endif

template <class T, bool kBackward>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    activated_product_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  const Pipeline pipeline(start_of_tiles(), problem.rows, problem.columns, problem.blocks_together);
  if (threadIdx.x < kStages) {
    pipeline.filled(threadIdx.x).start(1);
    pipeline.emptied(threadIdx.x).start(4 * pipeline.together);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  sync_cluster();
  await_inputs();
  // No block may end while its partner can still write to it.
  if (const int group = own_group(); group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (thread_in_group() == 0) load_tiles<T, kBackward>(problem, pipeline);
    __syncwarp();
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    take_tiles<T, kBackward>(problem, pipeline, group);
    sync_cluster();
  }
#endif
}

}  // namespace

bool has_activating_kernel(Cuda, const Gemm& problem, DType dtype, bool backward) {
  constexpr int64_t kLimit = 1 << 30;
  return has_warpgroups() && is_half(dtype) && !problem.transpose_a && problem.transpose_b != backward &&
         problem.inner % kPackSize == 0 && problem.columns % kPackSize == 0 && problem.rows >= kSide &&
         std::max({problem.rows, problem.columns, problem.flops() > 0x1p48 ? kLimit : problem.inner}) < kLimit;
}

Tensor multiply_and_activate(Cuda, const ActivatedProduct& task, bool in_pairs) {
  const Gemm& gemm = task.product.problem;
  const bool backward = task.gated.defined();
  const int together = in_pairs ? 2 : 1;
  const int64_t down = ceil_div(gemm.rows, kSide * together);
  const int64_t clusters = std::min<int64_t>(down * ceil_div(gemm.columns, kSide), cuda_context().sm_count / together);
  Tensor parts;
  if (backward)
    parts = Tensor::empty({down * together * kSide / kWarpRows, 1, gemm.columns}, DType::kFloat32, task.x.device());
  with_half_type(task.x.dtype(), [&]<class T>(T) {
    auto* kernel = backward ? activated_product_kernel<T, true> : activated_product_kernel<T, false>;
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
               "preparing a kernel");
    launch(
        kernel,
        {static_cast<unsigned>(clusters * together), 3 * kGroupThreads, kSharedBytes, static_cast<unsigned>(together)},
        Problem<T>{tiles_of(task.product.a.data(), {gemm.inner, gemm.rows}, {1, gemm.inner}, kSide),
                   tiles_of(task.product.b.data(), {gemm.stride_of_b(), backward ? gemm.inner : gemm.columns},
                            {1, gemm.stride_of_b()}),
                   static_cast<int>(gemm.rows), static_cast<int>(gemm.columns),
                   static_cast<int>(ceil_div(gemm.inner, kTileSide)), together, task.activation,
                   data_or_null<T>(task.product.bias), task.x.data<T>(), data_or_null<T>(task.activated),
                   data_or_null<T>(task.gated), data_or_null<float>(parts), overflow_flag(task.x.device())});
  });
  return parts;
}

}  // namespace mezzo
