// A GEMM of FP8 operands whose activation, or whose derivative, is cast to FP8 on the way out. The GEMM rounds to FP16
// before the activation sees it, and each result does before its cast.

#include "mezzo/ops/elementwise/gated_unit.cuh"
#include "mezzo/ops/matmul/fp8/cast_tiles.cuh"
#include "mezzo/ops/matmul/fp8/kernels.h"
#include "mezzo/ops/matmul/sm90/tile_pipeline.cuh"

namespace mezzo {
namespace {

using namespace tile_pipeline;

struct Fp8Problem : Operands {
  CUtensorMap tiles_of_x;
  // Of `activated` and `of_x`. Column 8 * a + i of the matrix is row a of plane i, so that a warp's stores to shared
  // memory spread over all banks.
  CUtensorMap transposes[2];
  Op activation;
  const __half* x;
  const __half* up;
  Fp8Cast activated;
  Fp8Cast of_x;
  Fp8Cast of_up;
  float* partial_sums;
  OverflowFlag flag;
  bool is_second_turn;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

using Words = uint4[kPackSize];
using Encoder = Fp8Encoder<false>;

// TMA stores tiles, so that no warp waits for memory. One lane of each warp starts it, and waits for it.
__device__ __forceinline__ bool starts_stores() { return threadIdx.x % kWarpSize == 0; }
__device__ __forceinline__ void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
__device__ __forceinline__ void start_store(const CUtensorMap& to, int3 place, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&to),
               "r"(place.x), "r"(place.y), "r"(place.z), "r"(from)
               : "memory");
}
// Until they have read their shared memory.
__device__ __forceinline__ void await_stores() {
  if (starts_stores()) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// A tile has two sides of 64 columns, which are staged one after the other. A thread has a square in each.
class Squares {
 public:
  __device__ __forceinline__ Squares(const Fp8Problem& problem, int2 corner, uint32_t room)
      : problem_(problem), corner_(corner), room_(room), thread_(thread_in_group()) {
    // Or the compiler would hold every address that follows from it in a register, beside the GEMM's sums.
    asm volatile("" : "+r"(thread_));
  }

  // Of x, and then of `up`.
  template <int kInputs>
  __device__ __forceinline__ void fetch(int side, Words (&to)[kInputs]) const {
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const __half* from = (input == 0 ? problem_.x : problem_.up) + int64_t{top()} * problem_.columns;
      cast_tiles::load_square(from + column_of(side), problem_.columns, rows_of(side), to[input]);
    }
  }

  // Of the upper sums, or with `first_row` 8 of the lower.
  template <bool kAddsBias>
  __device__ __forceinline__ void stage(const Accumulator& sums, int first_row, float factor, uint2 biases) const {
    const int row = warp() * kWarpRows + first_row + thread_ / 8 % 2 * 16 + thread_ % 8;
    stage_sums<__half, kAddsBias>(sums, factor, biases, [&](int piece) {
      return room_of(piece / 8) + swizzled(row, piece % 8 + thread_ / 16 % 2);
    });
  }

  // Stores the GEMM, and calls use(side, its words).
  template <class Use>
  __device__ __forceinline__ void finish_forward(Use use) const {
    show_to_copy_engine();
    __syncwarp();
    __half2 taint{};
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      if (starts_stores()) {
        start_store(problem_.tiles_of_x, {corner_.x + side * kTileSide, corner_.y + warp() * kWarpRows, 0},
                    room_of(side) + warp() * kWarpRows * kRowBytes);
      }
      Words products;
      read(side, products);
#pragma unroll
      for (int r = 0; r < kPackSize; ++r) {
        if (r >= rows_of(side)) products[r] = {};
#pragma unroll
        for (int i = 0; i < kPackSize / 2; ++i)
          taint = __hfma2(reinterpret_cast<const __half2*>(&products[r])[i], __half2{}, taint);
      }
      use(side, products);
    }
    problem_.flag.raise_if(!__hbeq2(taint, __half2{}));
  }

  template <class Function>
  __device__ __forceinline__ void activate(int side, const Words& products, Encoder& activated,
                                           Function function) const {
    Fp8Square codes;
#pragma unroll
    for (int r = 0; r < kPackSize; ++r) {
      Eight x = widen(as_halves(products[r]));
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) function(x[i]);
      codes.rows[r] = activated.encode(narrow<__half>(x), true);
    }
    if (activated.writes()) codes.store_straight(problem_.activated, top(), column_of(side));
  }

  // `inputs` come with their first squares.
  template <int kInputs, class Function>
  __device__ __forceinline__ void finish_backward(Words (&inputs)[kInputs], Encoder& activated, Encoder& of_x,
                                                  Encoder& of_up, Function function) const {
    __syncwarp();
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      Words products;
      read(side, products);
      Fp8Square codes[2];
      Fp8Square codes_of_up;
      Eight sums{};
#pragma unroll
      for (int r = 0; r < kPackSize; ++r) {
        if constexpr (kInputs == 2) {
          const GatedPack<__half> unit(inputs[0][r], inputs[1][r], function);
          codes[0].rows[r] = activated.encode(unit.result, true);
          codes[1].rows[r] = of_x.encode(unit.of_gate(products[r]), false);
          codes_of_up.rows[r] = of_up.encode(unit.of_up(products[r]), false);
        } else {
          Eight x = widen(as_halves(inputs[0][r]));
          Eight g = widen(as_halves(products[r]));
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) g[i] *= function(x[i]);
          const Halves rounded = narrow<__half>(g);
          g = widen(rounded);
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[i] += g[i];
          codes[0].rows[r] = activated.encode(narrow<__half>(x), true);
          codes[1].rows[r] = of_x.encode(rounded, false);
        }
      }
      if (side == 0) fetch(1, inputs);
      store_transposes(side, codes, {activated.writes(), of_x.writes() && problem_.of_x.transposed != nullptr});
      if (of_x.writes()) codes[1].store_straight(problem_.of_x, top(), column_of(side));
      if constexpr (kInputs == 2) {
        // The side's room holds only two transposes.
        if (of_up.writes()) cast_tiles::store_codes(codes_of_up, problem_.of_up, top(), column_of(side));
      } else {
        add_down_squares(sums);
        if (thread_ % kWarpSize < 8 && column_of(side) < problem_.columns)
          store_pack(problem_.partial_sums + int64_t{top() / kWarpRows} * problem_.columns + column_of(side), sums);
      }
    }
  }

 private:
  __device__ __forceinline__ int warp() const { return thread_ / kWarpSize; }
  __device__ __forceinline__ int top() const { return corner_.y + thread_ / 8 * kPackSize; }
  __device__ __forceinline__ int column_of(int side) const {
    return corner_.x + side * kTileSide + thread_ % 8 * kPackSize;
  }
  __device__ __forceinline__ int rows_of(int side) const {
    return column_of(side) < problem_.columns ? problem_.rows - top() : 0;
  }
  __device__ __forceinline__ uint32_t room_of(int side) const { return room_ + side * 2 * kTileBytes; }

  __device__ __forceinline__ void read(int side, Words& to) const {
#pragma unroll
    for (int r = 0; r < kPackSize; ++r)
      to[r] = load_shared(room_of(side) + swizzled(thread_ / 8 * kPackSize + r, thread_ % 8));
  }

  // Through that side's room, once the whole group has read it.
  __device__ __forceinline__ void store_transposes(int side, const Fp8Square (&codes)[2],
                                                   const bool (&wanted)[2]) const {
    const auto plane = [&](int which, int i) { return room_of(side) + which * kTileBytes + i * kSwizzleBytes; };
    const int down = thread_ / 8;
    sync_group();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      codes[which].each_column([&](int i, uint2 column) {
        asm volatile(
            "st.shared.v2.b32 [%0], {%1,%2};" ::"r"(plane(which, i) + swizzled(thread_ % 8, down / 2) + down % 2 * 8),
            "r"(column.x), "r"(column.y)
            : "memory");
      });
    }
    show_to_copy_engine();
    sync_group();
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      for (int i = 2 * warp(); i < 2 * warp() + 2 && wanted[which] && starts_stores(); ++i)
        start_store(problem_.transposes[which], {corner_.y / 2, (corner_.x + side * kTileSide) / 8, i},
                    plane(which, i));
    }
    __syncwarp();
  }

  const Fp8Problem& problem_;
  int2 corner_;
  uint32_t room_;
  unsigned thread_;
};

template <int kInputs>
__device__ __forceinline__ void take_fp8_tiles(const Fp8Problem& problem, const Pipeline<false>& pipeline, int group) {
  constexpr bool kBackward = kInputs > 0;
  const float factor = *problem.inverse_scales[0][0] * *problem.inverse_scales[0][1];
  Encoder activated(problem.activated, problem.is_second_turn);
  Encoder of_x(problem.of_x, problem.is_second_turn);
  Encoder of_up(problem.of_up, problem.is_second_turn);
  for (int tile = group; tile < pipeline.tiles; tile += 2) {
    const int2 corner = pipeline.corner_of(tile);
    const uint2 biases = kBackward ? uint2{} : biases_of(problem, corner.x);
    Accumulator upper;
    Accumulator lower;
    MainLoop loop(problem, pipeline, tile, group, upper, lower);
    loop.take(problem.steps, [&](uint32_t a, uint32_t b, bool adds) {
      // Each takes every other 8 rows of a, so that a warp has 32 rows that lie together.
      using Format = std::conditional_t<kBackward, E5m2, E4m3>;
      issue_wgmma<Format>(upper, SharedOperand<false>{a, 2 * kSwizzleBytes}, SharedOperand<false>{b}, adds);
      issue_wgmma<Format>(lower, SharedOperand<false>{a + kSwizzleBytes, 2 * kSwizzleBytes}, SharedOperand<false>{b},
                          adds);
    });
    loop.finish();
    await_stores();
    if constexpr (kBackward) sync_group();
    const Squares squares(problem, corner, pipeline.room(group));
    squares.stage<!kBackward>(upper, 0, factor, biases);
    Words inputs[kBackward ? kInputs : 1];
    if constexpr (kBackward) squares.fetch(0, inputs);
    squares.stage<!kBackward>(lower, 8, factor, biases);
    if constexpr (kBackward) {
      with_activation(problem.activation,
                      [&](auto function) { squares.finish_backward(inputs, activated, of_x, of_up, function); });
    } else {
      squares.finish_forward([&](int side, const Words& products) {
        with_activation(problem.activation,
                        [&](auto function) { squares.activate(side, products, activated, function); });
      });
    }
    if (starts_stores()) asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    __syncwarp();
  }
  await_stores();
  const bool leader = blockIdx.x == 0 && threadIdx.x == 0;
  activated.report(leader);
  if constexpr (kBackward) of_x.report(leader);
  if constexpr (kInputs == 2) of_up.report(leader);
}

#endif

// The epilogue reads so many matrices: none in forward, and in backward x, or a gated unit's two.
template <int kInputs>
__global__ void __launch_bounds__(kThreads, 1) activated_fp8_gemm_kernel(const __grid_constant__ Fp8Problem problem) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (problem.is_second_turn) {
    await_inputs();
    if (!problem.activated.measures() && !problem.of_x.measures() && !problem.of_up.measures()) return;
  }
  run_pipeline<false, false>(
      problem, [&](const Pipeline<false>& pipeline, int group) { take_fp8_tiles<kInputs>(problem, pipeline, group); });
#endif
}

CUtensorMap tiles_of_transpose(const Fp8Cast& cast) {
  if (cast.transposed == nullptr) return {};
  const int64_t pitch = round_up(cast.rows, kFp8Multiple) / 2;
  return tiles_of(cast.transposed, {pitch, cast.columns / 8, 8}, {1, 8 * pitch, pitch}, 8);
}

}  // namespace

bool has_activating_fp8_kernel(Cuda, const GemmTask& task) {
  const Gemm& problem = task.problem;
  return fits(problem) && problem.columns % kPackSize == 0 && problem.inner <= kLongestQuickSum && task.fp8 &&
         task.fp8->b.format.is_e4m3() && task.more.empty() && !task.addend.defined();
}

Tensor multiply_and_activate(Cuda, const ActivatedFp8Gemm& task) {
  const Gemm& gemm = task.product.problem;
  Operands operands = operands_of(task.product, TileSchedule::kPingPongInPairs);
  if (task.is_backward()) add_epilogue_input(operands, task.x);
  if (task.up.defined()) add_epilogue_input(operands, task.up);
  Tensor parts = task.is_backward() && !task.up.defined() ? room_for_sums(operands, task.x.device()) : Tensor();
  Fp8Problem problem{
      operands,
      tiles_of(task.x.data(), {gemm.columns, gemm.rows, 1}, {1, gemm.columns, gemm.columns * gemm.rows}, kWarpRows),
      {tiles_of_transpose(task.activated), tiles_of_transpose(task.of_x)},
      task.activation,
      task.x.data<__half>(),
      data_or_null<__half>(task.up),
      task.activated,
      task.of_x,
      task.of_up,
      data_or_null<float>(parts),
      overflow_flag(task.x.device())};
  const auto kernel = task.up.defined()    ? activated_fp8_gemm_kernel<2>
                      : task.is_backward() ? activated_fp8_gemm_kernel<1>
                                           : activated_fp8_gemm_kernel<0>;
  launch_on_tiles(kernel, problem);
  problem.is_second_turn = true;
  if (task.is_backward()) launch_on_tiles(kernel, problem);
  return parts;
}

}  // namespace mezzo
