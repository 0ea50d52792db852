// A GEMM with an activation, or with its derivative, on the way out. The GEMM rounds before the activation sees it.

#include "mezzo/ops/elementwise/fp8_cast.cuh"
#include "mezzo/ops/elementwise/gated_unit.cuh"
#include "mezzo/ops/matmul/sm90/tile_pipeline.cuh"
#include "mezzo/ops/matmul/task.h"

namespace mezzo {
namespace {

using namespace tile_pipeline;

template <class T>
struct Problem : Operands {
  Op activation;
  const T* bias;
  const T* addend;  // only with no activation
  T* x;
  T* activated;
  T* of_x;
  T* up;
  T* of_up;
  float* partial_sums;
  OverflowFlag flag;
  // With a gate's GEMM beside that of `up`.
  const T* bias_of_gate;
  int width;
  Fp8Cast cast;
  // A gated unit's tensors are far larger than L2, where they would only push the operands out.
  bool streams;

  template <class Words>
  __device__ __forceinline__ void store(T* to, const Words& words) const {
    if (streams) return stream_out(to, words);
    *reinterpret_cast<uint4*>(to) = reinterpret_cast<const uint4&>(words);
  }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

__device__ __forceinline__ int staged_place(int row, int piece) { return row * kSide * 2 + (piece ^ (row & 7)) * 16; }

// This thread's 16 packs of a tile, all in one column, four at a time.
template <class T, bool kBackward, bool kHasUp>
class TileEnd {
  static constexpr int kAtOnce = 4;
  static constexpr bool kReadsX = kBackward || kHasUp;
  static constexpr int kInputs = kBackward && kHasUp ? 2 : 1;  // x or else the addend, and then up
  using Halves = Pack<T, kPackSize>;

 public:
  __device__ __forceinline__ TileEnd(const Problem<T>& problem, int2 corner)
      : problem_(problem),
        column_(corner.x + threadIdx.x % 16 * kPackSize),
        top_(corner.y + thread_in_group() / kWarpSize * 16 + threadIdx.x % kWarpSize / 16) {}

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
        Eight x = widen(reinterpret_cast<const Pack<T, kPackSize>&>(inputs[k]));
        Eight g = widen(reinterpret_cast<const Pack<T, kPackSize>&>(products[k]));
        if constexpr (kHasUp) {
          finish_gated_unit(x, widen(reinterpret_cast<const Halves&>(ups[k])), g, row, sums, function);
          if (!kBackward && is_inside(row)) problem_.store(problem_.up + offset, products[k]);
        } else {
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
      problem_.flag.raise_if(checks && !are_finite(sums));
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

  template <class Function>
  __device__ __forceinline__ void finish_gated_unit(const Eight& x, const Eight& up, const Eight& dy, int row,
                                                    Eight& taints, Function function) const {
    const GatedPack<T> unit(x, up, taints, function);
    if (!is_inside(row)) return;
    if (problem_.activated != nullptr) problem_.store(problem_.activated + offset_of(row), unit.result);
    if constexpr (kBackward) {
      problem_.store(problem_.of_x + offset_of(row), unit.of_gate(dy, up));
      problem_.store(problem_.of_up + offset_of(row), unit.of_up(dy));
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

// The sums of each FP8 term are in units of its own, and are then scaled to those of the next term.
template <class Format>
__device__ __forceinline__ void take_fp8_terms(const Operands& problem, MainLoop& loop, Accumulator& upper,
                                               Accumulator& lower) {
  const auto unit_of = [&](int term) {
    return term < problem.fp8_terms ? *problem.inverse_scales[term][0] * *problem.inverse_scales[term][1] : 1;
  };
  for (int term = 0; term < problem.fp8_terms; ++term) {
    const float left = __fdividef(unit_of(term), unit_of(term + 1));
    const float right = problem.side_by_side ? *problem.inverse_scales[0][0] * *problem.inverse_scale_of_right_b : left;
    loop.take(problem.steps_of_term[term], [&](uint32_t a, uint32_t b, bool adds) {
      issue_wgmma<Format>(upper, SharedOperand<false>{a}, SharedOperand<false>{b}, adds);
      issue_wgmma<Format>(lower, SharedOperand<false>{a + kTileBytes}, SharedOperand<false>{b}, adds);
    });
    loop.wait();
#pragma unroll
    for (int i = 0; i < kWgmmaColumns / 2; ++i) {
      upper[i] *= i < kWgmmaColumns / 4 ? left : right;
      lower[i] *= i < kWgmmaColumns / 4 ? left : right;
    }
    pin(upper);
    pin(lower);
  }
}

// Returns where this warp's rows of the tile lie, rounded. bias_at(column) is the word with two biases of the tile.
template <class T, bool kAlongColumns, class Bias>
__device__ __forceinline__ uint32_t multiply_and_stage(const Problem<T>& problem, const Pipeline& pipeline, int tile,
                                                       int group, Bias bias_at) {
  const uint32_t own = pipeline.room_of_group(0) + threadIdx.x / kWarpSize * kWarpBytes;
  uint32_t biases[kSide / 8] = {};  // this thread's two of each 8 columns
#pragma unroll
  for (int j = 0; !kAlongColumns && j < kSide / 8; ++j) biases[j] = bias_at(j * 8);
  Accumulator upper;
  Accumulator lower;
  MainLoop loop(problem, pipeline, tile, group, upper, lower);
  const auto take = [&]<int kInner>(int steps, Int<kInner>) {
    loop.take(steps, [&](uint32_t a, uint32_t b, bool adds) {
      issue_wgmma<T, kInner>(upper, SharedOperand<false>{a}, SharedOperand<kAlongColumns>{b}, adds);
      issue_wgmma<T, kInner>(lower, SharedOperand<false>{a + kTileBytes}, SharedOperand<kAlongColumns>{b}, adds);
    });
  };
  if constexpr (std::is_same_v<T, __half>)
    take_fp8_terms<std::conditional_t<kAlongColumns, E5m2, E4m3>>(problem, loop, upper, lower);
  take(loop.steps_left() - problem.narrow_terms, Int<kTileSide>());
  take(problem.narrow_terms, Int<kNarrow>());
  loop.finish();
  const auto stage = [&](const Accumulator& sums, uint32_t to) {
    const int lane = threadIdx.x % kWarpSize;
    stage_sums<T, !kAlongColumns>(
        sums, 1, [&](int piece) { return biases[piece]; },
        [&](int piece) { return to + staged_place(lane % 16, piece + lane / 16); });
  };
  stage(upper, own);
  stage(lower, own + kWarpBytes / 2);
  __syncwarp();
  return own;
}

// This thread's two of the 8 biases from that column on.
template <class T>
__device__ __forceinline__ uint32_t two_biases(const T* bias, int column, int columns) {
  return bias == nullptr ? 0
                         : reinterpret_cast<const uint32_t*>(bias)[min(column + threadIdx.x % 4 * 2, columns - 2) >> 1];
}

// The left half of a tile is the gate, and the right half `up`.
template <class T>
__device__ __forceinline__ void take_gated_tiles(const Problem<T>& problem, const Pipeline& pipeline, int group) {
  const int lane = threadIdx.x % kWarpSize;
  Fp8Encoder<false> encoder(problem.cast, false);
  for (int tile = group; tile < pipeline.tiles; tile += 2) {
    const int2 corner = pipeline.corner_of(tile);
    const uint32_t own = multiply_and_stage<T, false>(problem, pipeline, tile, group, [&](int column) {
      return two_biases(column < kTileSide ? problem.bias_of_gate : problem.bias, corner.x / 2 + column % kTileSide,
                        problem.width);
    });
    const int column = corner.x / 2 + lane % 8 * kPackSize;
    Eight taints{};
    with_activation(problem.activation, [&](auto function) {
#pragma unroll 4
      for (int staged = lane / 8; staged < kWarpRows; staged += 4) {
        const uint4 x = load_shared(own + staged_place(staged, lane % 8));
        const uint4 up = load_shared(own + staged_place(staged, lane % 8 + 8));
        const auto values_of = [](const uint4& words) {
          return widen(reinterpret_cast<const Pack<T, kPackSize>&>(words));
        };
        const GatedPack<T> unit(values_of(x), values_of(up), taints, function);
        const int row = corner.y + staged / 16 * kTileSide + thread_in_group() / kWarpSize * 16 + staged % 16;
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
    problem.flag.raise_if(!are_finite(taints));
    __syncwarp();
  }
  encoder.report(blockIdx.x == 0 && threadIdx.x == 0);
}

template <class T, bool kBackward, bool kHasUp, bool kAlongColumns>
__device__ __forceinline__ void take_tiles(const Problem<T>& problem, const Pipeline& pipeline, int group) {
  for (int tile = group; tile < pipeline.tiles; tile += 2) {
    const int2 corner = pipeline.corner_of(tile);
    TileEnd<T, kBackward, kHasUp> end(problem, corner);
    end.fetch(0);
    const uint32_t own = multiply_and_stage<T, kAlongColumns>(problem, pipeline, tile, group, [&](int column) {
      return two_biases(problem.bias, corner.x + column, problem.columns);
    });
    const int part = corner.y / kWarpRows + thread_in_group() / kWarpSize;
    if (kAlongColumns != kBackward || (!kBackward && !kHasUp && problem.activated == nullptr)) {
      end.template finish<true>(own, part, [](float&) { return 1.0F; }, !kAlongColumns);
    } else {
      with_activation(problem.activation, [&](auto function) { end.template finish<false>(own, part, function); });
    }
    __syncwarp();
  }
}

#endif

// A plain backward GEMM has forward's epilogue.
template <class T, bool kBackward, bool kHasUp, bool kAlongColumns = kBackward>
__global__ void __launch_bounds__(kThreads, 1) activated_gemm_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_pipeline<kAlongColumns>(problem, [&](const Pipeline& pipeline, int group) {
    take_tiles<T, kBackward, kHasUp, kAlongColumns>(problem, pipeline, group);
  });
#endif
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) gated_gemm_kernel(const __grid_constant__ Problem<T> problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  run_pipeline<false>(problem,
                      [&](const Pipeline& pipeline, int group) { take_gated_tiles(problem, pipeline, group); });
#endif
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

Tensor multiply_and_activate(Cuda, const ActivatedGemm& task, bool in_pairs) {
  const GemmTask& product = task.product;
  const bool backward = task.of_x.defined();
  Operands operands = operands_of(product, in_pairs, task.gate);
  const bool has_up = task.up.defined();
  if (backward || (has_up && task.gate == nullptr)) add_epilogue_input(operands, task.x);
  if (backward && has_up) add_epilogue_input(operands, task.up);
  if (product.addend.defined()) add_epilogue_input(operands, product.addend);
  Tensor parts = backward && !has_up ? room_for_sums(operands, task.x.device()) : Tensor();
  with_half_type(task.x.dtype(), [&]<class T>(T) {
    auto* kernel = has_up ? (backward ? activated_gemm_kernel<T, true, true> : activated_gemm_kernel<T, false, true>)
                          : (backward ? activated_gemm_kernel<T, true, false> : activated_gemm_kernel<T, false, false>);
    if (!backward && !product.problem.transpose_b) kernel = activated_gemm_kernel<T, false, false, true>;
    if (task.gate != nullptr) kernel = gated_gemm_kernel<T>;
    launch_on_tiles(
        kernel,
        Problem<T>{operands, task.activation, data_or_null<T>(product.bias), data_or_null<T>(product.addend),
                   task.x.data<T>(), data_or_null<T>(task.activated), data_or_null<T>(task.of_x),
                   data_or_null<T>(task.up), data_or_null<T>(task.of_up), data_or_null<float>(parts),
                   overflow_flag(task.x.device()), task.gate != nullptr ? data_or_null<T>(task.gate->bias) : nullptr,
                   static_cast<int>(product.problem.columns), task.cast, task.x.bytes() >= int64_t{100} << 20});
  });
  return parts;
}

}  // namespace mezzo
