// A GEMM on CUDA cores. A block keeps a square of the result in registers, and passes strips of both operands
// through shared memory as floats. Whatever the stored type, arithmetic is FP32 and rounds once, at the store.

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

// A thread works on squares of 4x4, which lie 64 apart so that a warp's reads meet no bank twice.
constexpr int kQuad = 4;
constexpr int kSpread = 64;

template <class T>
struct Operand {
  const T* data;
  int side;  // its rows in the GEMM, or its columns
  bool stored_along_inner;
};

// A strip has one pack for each thread.
template <int kSide>
struct Strip {
  static constexpr int kDepth = kBlockThreads * kQuad / kSide;
  static constexpr int kPitch = kSide + kQuad;
  alignas(16) float at[kDepth * kPitch];
};

// Brings this thread's pack of each strip, with zeros beyond the matrix.
template <class T, int kSide>
class StripLoader {
  using Shared = Strip<kSide>;

 public:
  __device__ StripLoader(const Operand<T>& operand, int64_t matrix, int first, int inner)
      : along_inner_(operand.stored_along_inner) {
    const int packs = (along_inner_ ? Shared::kDepth : kSide) / kQuad;
    const int line = threadIdx.x / packs;
    const int along = threadIdx.x % packs * kQuad;
    const int position = along_inner_ ? line : along;
    const int depth = along_inner_ ? along : line;
    const int64_t stride = along_inner_ ? inner : operand.side;
    next_ = operand.data + matrix * operand.side * inner +
            (along_inner_ ? (first + position) * stride + depth : depth * stride + first + position);
    step_ = along_inner_ ? 1 : operand.side;
    side_left_ = operand.side - first - position;
    inner_left_ = inner - depth;
    place_ = depth * Shared::kPitch + position;
    packed_ = stride % kQuad == 0;
  }

  __device__ __forceinline__ void load() {
    const int present = min(side_left_, inner_left_) <= 0 ? 0 : along_inner_ ? inner_left_ : side_left_;
    if (packed_ && present >= kQuad) {
      pack_ = load_pack<kQuad>(next_);
    } else {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) pack_[i] = i < present ? next_[i] : T{};
    }
    next_ += int64_t{step_} * Shared::kDepth;
    inner_left_ -= Shared::kDepth;
  }

  __device__ __forceinline__ void store(Shared& strip) const {
    const Floats<kQuad> values = widen(pack_);
    if (!along_inner_) return store_pack(strip.at + place_, values);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) strip.at[place_ + i * Shared::kPitch] = values[i];
  }

 private:
  const T* next_;
  int step_;
  int side_left_;
  int inner_left_;
  int place_;
  bool along_inner_;
  bool packed_;
  Pack<T, kQuad> pack_;
};

template <class T, int kSide>
__global__ void __launch_bounds__(kBlockThreads, 2)
    tiles_kernel(Operand<T> a, Operand<T> b, int inner, const T* bias, T* out) {
  using Shared = Strip<kSide>;
  constexpr int kQuads = kSide / kSpread;
  __shared__ Shared of_a[2];
  __shared__ Shared of_b[2];
  const unsigned across = ceil_div(b.side, kSide);
  const unsigned down = ceil_div(a.side, kSide);
  const int first_column = blockIdx.x % across * kSide;
  const int first_row = blockIdx.x / across % down * kSide;
  const int64_t matrix = blockIdx.x / across / down;
  // A warp covers 4 by 8 threads.
  const int row = (threadIdx.x / 64 * 4 + threadIdx.x % 32 / 8) * kQuad;
  const int column = (threadIdx.x / 32 % 2 * 8 + threadIdx.x % 8) * kQuad;

  StripLoader<T, kSide> left(a, matrix, first_row, inner);
  StripLoader<T, kSide> right(b, matrix, first_column, inner);
  Floats<kQuad> sums[kQuads * kQuad][kQuads] = {};
  await_inputs();
  left.load();
  right.load();
  for (int done = 0, turn = 0; done < inner; done += Shared::kDepth, turn ^= 1) {
    left.store(of_a[turn]);
    right.store(of_b[turn]);
    __syncthreads();
    left.load();
    right.load();
#pragma unroll
    for (int k = 0; k < Shared::kDepth; ++k) {
      Floats<kQuad> from_a[kQuads];
      Floats<kQuad> from_b[kQuads];
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        from_a[q] = load_pack<kQuad>(of_a[turn].at + k * Shared::kPitch + q * kSpread + row);
        from_b[q] = load_pack<kQuad>(of_b[turn].at + k * Shared::kPitch + q * kSpread + column);
      }
#pragma unroll
      for (int i = 0; i < kQuads * kQuad; ++i) {
#pragma unroll
        for (int j = 0; j < kQuads * kQuad; ++j) {
          float& sum = sums[i][j / kQuad][j % kQuad];
          sum = fmaf(from_a[i / kQuad][i % kQuad], from_b[j / kQuad][j % kQuad], sum);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kQuads * kQuad; ++i) {
#pragma unroll
    for (int q = 0; q < kQuads; ++q) {
      const int y = first_row + i / kQuad * kSpread + row + i % kQuad;
      const int x = first_column + q * kSpread + column;
      if (y >= a.side || x >= b.side) continue;
      T* to = out + (matrix * a.side + y) * b.side + x;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        if (bias != nullptr && x + j < b.side) sums[i][q][j] += static_cast<float>(bias[x + j]);
      }
      const Pack<T, kQuad> pack = narrow<T>(sums[i][q]);
      if (b.side % kQuad == 0) {
        store_pack(to, pack);
        continue;
      }
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        if (x + j < b.side) to[j] = pack[j];
      }
    }
  }
}

}  // namespace

void multiply_tiles(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                    const Tensor& bias) {
  const auto blocks = [&](int64_t side) {
    return problem.batch * ceil_div(problem.rows, side) * ceil_div(problem.columns, side);
  };
  require(std::max({problem.rows, problem.columns, problem.inner, blocks(64)}) < (int64_t{1} << 31) - 128,
          "matmul: a product of {}x{}x{} is too large for CUDA cores", problem.rows, problem.inner, problem.columns);
  const bool large = blocks(128) >= cuda_context().sm_count && std::min(problem.rows, problem.columns) > 64;
  const auto run = [&]<class T>(T) {
    launch(large ? tiles_kernel<T, 128> : tiles_kernel<T, 64>, {static_cast<unsigned>(blocks(large ? 128 : 64))},
           Operand<T>{a.data<T>(), static_cast<int>(problem.rows), !problem.transpose_a},
           Operand<T>{b.data<T>(), static_cast<int>(problem.columns), problem.transpose_b},
           static_cast<int>(problem.inner), data_or_null<T>(bias), out.data<T>());
  };
  with_float_type(a.dtype(), run);
}

}  // namespace mezzo
