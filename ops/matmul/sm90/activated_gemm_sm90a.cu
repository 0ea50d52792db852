// A GEMM with an activation, or with its derivative, on the way out. The GEMM rounds before the activation sees it.

#include "mezzo/ops/elementwise/fp8_cast.cuh"
#include "mezzo/ops/elementwise/gated_unit.cuh"
#include "mezzo/ops/matmul/fp8/kernels.h"
#include "mezzo/ops/matmul/sm90/staged_tiles.cuh"
#include "mezzo/ops/matmul/task.h"

namespace mezzo {
namespace {

using namespace tile_pipeline;

template <class T>
struct Problem : Operands {
  Op activation;
  const T* addend;  // only with no activation
  T* x;
  T* activated;
  T* of_x;
  T* up;
  T* of_up;
  float* partial_sums;
  OverflowFlag flag;
  Fp8Cast cast;  // only with a gate's GEMM beside that of `up`
  // A gated unit's tensors are far larger than L2, where they would only push the operands out.
  bool streams;

  template <class Words>
  __device__ __forceinline__ void store(T* to, const Words& words) const {
    if (streams) return stream_out(to, words);
    *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(words);
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// This thread's 16 packs of a tile, all in one column, four at a time.
template <class T, bool kBackward, bool kHasUp>
class TileEnd {
  static constexpr int kAtOnce = 4;
  static constexpr bool kReadsX = kBackward || kHasUp;
  static constexpr int kInputs = kBackward && kHasUp ? 2 : 1;  // x or else the addend, and then up
  using Halves = Pack<T, kPackSize>;

 public:
  __device__ __forceinline__ TileEnd(const Problem<T>& problem, int2 corner, int quarter)
      : problem_(problem),
        column_(corner.x + threadIdx.x % 16 * kPackSize),
        top_(corner.y + quarter * 16 + threadIdx.x % kWarpSize / 16) {}

  __device__ __forceinline__ void fetch(int round) {
    if (!kReadsX && problem_.addend == nullptr) return;
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        if (const int row = row_of(round, k); is_inside(row)) {
          const auto* from = reinterpret_cast<const uint4*>(address_of(input) + offset_of(row));
          next_[input][k] = kHasUp && problem_.streams ? stream_in(from) : *from;
        }
      }
    }
  }

  template <bool kIsPlain, class Function>
  __device__ __forceinline__ void finish(uint32_t staged, int part, Function function, bool checks = true) {
    const bool adds = kIsPlain && !kReadsX && problem_.addend != nullptr;
    Eight sums{};
    bool overflows = false;
#pragma unroll 1
    for (int round = 0; round < kWarpRows / 2 / kAtOnce; ++round) {
      uint4 inputs[kAtOnce];
      uint4 products[kAtOnce];
      uint4 ups[kAtOnce];
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        products[k] = load_shared(
            staged + staged_place((round * kAtOnce + k) * 2 + threadIdx.x % kWarpSize / 16, threadIdx.x % 16));
        inputs[k] = kReadsX ? next_[0][k] : products[k];
        if (adds) products[k] = sum_of(products[k], next_[0][k]);
        ups[k] = kBackward ? next_[1][k] : products[k];
      }
      if ((kReadsX || adds) && round + 1 < kWarpRows / 2 / kAtOnce) fetch(round + 1);
#pragma unroll
      for (int k = 0; k < kAtOnce; ++k) {
        const int row = row_of(round, k);
        const int64_t offset = offset_of(row);
        if constexpr (kHasUp) {
          const GatedPack<T> unit(inputs[k], ups[k], function);
          overflows |= unit.overflows();
          if (is_inside(row)) store_gated_unit(unit, products[k], offset);
        } else {
          Eight x = widen(reinterpret_cast<const Halves&>(inputs[k]));
          Eight g = widen(reinterpret_cast<const Halves&>(products[k]));
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) {
            if (!kBackward) sums[i] = fmaf(x[i], 0, sums[i]);
            g[i] *= function(x[i]);
          }
          const Pack<T, kPackSize> activated = narrow<T>(x);
          if constexpr (kBackward) {
            const Pack<T, kPackSize> of_x = narrow<T>(g);
            g = widen(of_x);
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) sums[i] += g[i];
            if (is_inside(row)) store_pack(problem_.of_x + offset, of_x);
          } else if (is_inside(row)) {
            *reinterpret_cast<uint4*>(problem_.x + offset) = products[k];
          }
          if (is_inside(row) && problem_.activated != nullptr) store_pack(problem_.activated + offset, activated);
        }
      }
    }
    if constexpr (kBackward && !kHasUp) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += __shfl_xor_sync(kFullWarp, sums[i], 16);
      if (threadIdx.x % kWarpSize < 16 && column_ < problem_.columns)
        store_pack(problem_.partial_sums + int64_t{part} * problem_.columns + column_, sums);
    } else if constexpr (!kBackward) {
      problem_.flag.raise_if(checks && (overflows || !are_finite(sums)));
    }
  }

 private:
  __device__ __forceinline__ static uint4 sum_of(const uint4& first, const uint4& second) {
    Eight sums = widen(reinterpret_cast<const Halves&>(first));
    const Eight terms = widen(reinterpret_cast<const Halves&>(second));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) sums[i] += terms[i];
    const Halves rounded = narrow<T>(sums);
    return reinterpret_cast<const uint4&>(rounded);
  }

  __device__ __forceinline__ void store_gated_unit(const GatedPack<T>& unit, const uint4& product,
                                                   int64_t offset) const {
    if (problem_.activated != nullptr) problem_.store(problem_.activated + offset, unit.result);
    if constexpr (kBackward) {
      problem_.store(problem_.of_x + offset, unit.of_gate(product));
      problem_.store(problem_.of_up + offset, unit.of_up(product));
    } else {
      problem_.store(problem_.up + offset, product);
    }
  }

  __device__ __forceinline__ const T* address_of(int input) const {
    return input == 1 ? problem_.up : kReadsX ? problem_.x : problem_.addend;
  }
  __device__ __forceinline__ int row_of(int round, int k) const {
    return top_ + round / 2 * kTileSide + round % 2 * 8 + 2 * k;
  }
  __device__ __forceinline__ bool is_inside(int row) const { return row < problem_.rows && column_ < problem_.columns; }
  __device__ __forceinline__ int64_t offset_of(int row) const { return int64_t{row} * problem_.columns + column_; }

  const Problem<T>& problem_;
  int column_;
  int top_;
  uint4 next_[2][kAtOnce] = {};  // as words, or the compiler would take each load apart at once
};

// The left half of a tile is the gate, and the right half `up`.
template <class T, class Tiles>
__device__ __forceinline__ void finish_gated_tiles(const Problem<T>& problem, const Tiles& tiles) {
  const int lane = threadIdx.x % kWarpSize;
  Fp8Encoder<false> encoder(problem.cast, false);
  tiles.each([&](int2 corner, int quarter, auto await_tile) {
    const uint32_t own = await_tile();
    const int column = corner.x / 2 + lane % 8 * kPackSize;
    bool overflows = false;
    with_activation(problem.activation, [&](auto function) {
#pragma unroll 4
      for (int staged = lane / 8; staged < kWarpRows; staged += 4) {
        const uint4 x = load_shared(own + staged_place(staged, lane % 8));
        const uint4 up = load_shared(own + staged_place(staged, lane % 8 + 8));
        const GatedPack<T> unit(x, up, function);
        overflows |= unit.overflows();
        const int row = corner.y + staged / 16 * kTileSide + quarter * 16 + staged % 16;
        if (row >= problem.rows || column >= problem.width) continue;
        const int64_t offset = int64_t{row} * problem.width + column;
        problem.store(problem.x + offset, x);
        problem.store(problem.up + offset, up);
        if (problem.activated != nullptr) problem.store(problem.activated + offset, unit.result);
        if constexpr (std::is_same_v<T, __half>) {
          if (!problem.cast.is_wanted()) continue;
          const uint2 codes = encoder.encode(unit.result, true);
          if (encoder.writes()) *reinterpret_cast<uint2*>(problem.cast.straight + offset) = codes;
        }
      }
    });
    problem.flag.raise_if(overflows);
  });
  encoder.report(tiles.is_leader());
}

template <class T, bool kBackward, bool kHasUp, bool kAlongColumns, class Tiles>
__device__ __forceinline__ void finish_tiles(const Problem<T>& problem, const Tiles& tiles) {
  tiles.each([&](int2 corner, int quarter, auto await_tile) {
    TileEnd<T, kBackward, kHasUp> end(problem, corner, quarter);
    end.fetch(0);
    const uint32_t own = await_tile();
    const int part = corner.y / kWarpRows + quarter;
    if (kAlongColumns != kBackward || (!kBackward && !kHasUp && problem.activated == nullptr)) {
      end.template finish<true>(own, part, [](float&) { return 1.0F; }, !kAlongColumns);
    } else {
      with_activation(problem.activation, [&](auto function) { end.template finish<false>(own, part, function); });
    }
  });
}

#endif

// A plain backward GEMM has forward's epilogue.
template <class T, bool kCooperative, bool kBackward, bool kHasUp, bool kAlongColumns = kBackward>
__global__ void __launch_bounds__(kThreads, 1) activated_gemm_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_staged<T, kAlongColumns, kCooperative>(
      problem, [&](const auto& tiles) { finish_tiles<T, kBackward, kHasUp, kAlongColumns>(problem, tiles); });
#endif
}

template <class T, bool kCooperative>
__global__ void __launch_bounds__(kThreads, 1) gated_gemm_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_staged<T, false, kCooperative>(problem, [&](const auto& tiles) { finish_gated_tiles(problem, tiles); });
#endif
}

template <class T, bool kCooperative>
auto* kernel_for(const ActivatedGemm& task) {
  const bool has_up = task.up.defined();
  if (task.gate != nullptr) return gated_gemm_kernel<T, kCooperative>;
  if (task.of_x.defined()) {
    return has_up ? activated_gemm_kernel<T, kCooperative, true, true>
                  : activated_gemm_kernel<T, kCooperative, true, false>;
  }
  if (!task.product.problem.transpose_b) return activated_gemm_kernel<T, kCooperative, false, false, true>;
  return has_up ? activated_gemm_kernel<T, kCooperative, false, true>
                : activated_gemm_kernel<T, kCooperative, false, false>;
}

}  // namespace

bool has_activating_kernel(Cuda, const GemmTask& task, bool backward) {
  const Gemm& problem = task.problem;
  int64_t inner_in_fp8 = 0;
  for (const GemmTerm& term : task.terms()) {
    if (!term.fp8) continue;
    if (term.fp8->a.format.is_e4m3() == backward || !term.fp8->b.format.is_e4m3()) return false;
    inner_in_fp8 += term.inner;
  }
  return fits(problem) && is_half(task.dtype()) && !problem.transpose_a && problem.transpose_b != backward &&
         problem.inner % kPackSize == 0 && problem.columns % kPackSize == 0 && inner_in_fp8 <= kLongestQuickSum;
}

Tensor multiply_and_activate(Cuda, const ActivatedGemm& task, TileSchedule schedule) {
  const GemmTask& product = task.product;
  const bool backward = task.of_x.defined();
  Operands operands = operands_of(product, schedule, task.gate);
  const bool has_up = task.up.defined();
  if (backward || (has_up && task.gate == nullptr)) add_epilogue_input(operands, task.x);
  if (backward && has_up) add_epilogue_input(operands, task.up);
  if (product.addend.defined()) add_epilogue_input(operands, product.addend);
  Tensor parts = backward && !has_up ? room_for_sums(operands, task.x.device()) : Tensor();
  const bool is_cooperative = schedule == TileSchedule::kCooperative;
  with_half_type(task.x.dtype(), [&]<class T>(T) {
    launch_on_tiles(is_cooperative ? kernel_for<T, true>(task) : kernel_for<T, false>(task),
                    Problem<T>{operands, task.activation, data_or_null<T>(product.addend), task.x.data<T>(),
                               data_or_null<T>(task.activated), data_or_null<T>(task.of_x), data_or_null<T>(task.up),
                               data_or_null<T>(task.of_up), data_or_null<float>(parts), overflow_flag(task.x.device()),
                               task.cast, task.x.bytes() >= int64_t{100} << 20},
                    is_cooperative);
  });
  return parts;
}

}  // namespace mezzo
