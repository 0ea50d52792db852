// Casts to FP8. An activation or a row norm that is pending on a matrix, or an activation's derivative, is applied as
// it loads and never stored.

#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/matmul/fp8/cast_tiles.cuh"
#include "mezzo/ops/matmul/fp8/kernels.h"

namespace mezzo {
namespace {

using namespace cast_tiles;

enum class Source : uint8_t { kStored, kNorm, kActivation, kDerivative };

struct Job {
  Fp8Cast cast;
  int64_t given_rows;
  Source source;
  const __half* x;
  const __half* dy;
  Op activation;
  const RowScale* scales;
  const float* weight;
  const float* bias;
  float* partial_sums;
  unsigned across;
  unsigned first_tile;
  unsigned end_tile;
};

struct Jobs {
  static constexpr int kMost = 3;

  void add(Job job) {
    job.across = static_cast<unsigned>(ceil_div(job.cast.columns, kTile));
    job.first_tile = tiles;
    job.end_tile = tiles += job.across * static_cast<unsigned>(ceil_div(job.cast.rows, kTile));
    at[count++] = job;
  }

  bool activate() const {
    return std::any_of(at, at + count, [](const Job& job) { return job.source >= Source::kActivation; });
  }

  Job at[kMost];
  int count;
  unsigned tiles;
};

// Adds up the block's sums of each column, in a fixed order.
__device__ __forceinline__ void store_column_sums(Eight own, int place, int64_t count, float* sums) {
  __shared__ Eight of_warp[kWarpsDown][kTile / kSquare];
  add_down_squares(own);
  __syncthreads();
  if (threadIdx.x % kWarpSize < 8) of_warp[threadIdx.x / kWarpSize % kWarpsDown][place] = own;
  __syncthreads();
  if (threadIdx.x >= kTile || threadIdx.x >= count) return;
  float total = 0;
  for (const auto& warp : of_warp) total += warp[threadIdx.x / kSquare][threadIdx.x % kSquare];
  sums[threadIdx.x] = total;
}

// This thread's square, as the separate op would have stored it.
class Square {
 public:
  __device__ __forceinline__ Square(const Job& job, int64_t top, int64_t column)
      : job_(job), top_(top), column_(column), rows_(rows_of_square({job.given_rows, job.cast.columns}, top, column)) {
    load(job.x, words_);
  }

  __device__ __forceinline__ Halves& operator[](int r) { return reinterpret_cast<Halves&>(words_[r]); }

  __device__ __forceinline__ void activate(OverflowFlag flag) {
    with_activation(job_.activation, [&](auto function) {
#pragma unroll
      for (int r = 0; r < kSquare; ++r) {
        Eight values = widen((*this)[r]);
        flag.raise_if(!are_finite(values));
#pragma unroll
        for (int i = 0; i < kSquare; ++i) function(values[i]);
        (*this)[r] = narrow<__half>(values);
      }
    });
  }

  // Returns the sums of its columns.
  __device__ __forceinline__ Eight take_derivative() {
    uint4 given[kSquare];
    load(job_.dy, given);
    Eight sums{};
    with_activation(job_.activation, [&](auto function) {
#pragma unroll
      for (int r = 0; r < kSquare; ++r) {
        Eight x = widen((*this)[r]);
        Eight g = widen(as_halves(given[r]));
#pragma unroll
        for (int i = 0; i < kSquare; ++i) g[i] *= function(x[i]);
        g = widen((*this)[r] = narrow<__half>(g));
#pragma unroll
        for (int i = 0; i < kSquare; ++i) sums[i] += g[i];
      }
    });
    return sums;
  }

  // The eight lanes that share these rows each load the scale of one.
  __device__ __forceinline__ RowScale own_scale() const {
    return job_.scales[min(top_ + threadIdx.x % 8, job_.cast.rows - 1)];
  }

  __device__ __forceinline__ void normalize(const RowScale& own) {
    const int64_t column = rows_ > 0 ? column_ : 0;
    const Eight weights =
        job_.weight != nullptr ? load_pack<kSquare>(job_.weight + column) : Eight{1, 1, 1, 1, 1, 1, 1, 1};
    const Eight shifts = job_.bias != nullptr ? load_pack<kSquare>(job_.bias + column) : Eight{};
#pragma unroll
    for (int r = 0; r < kSquare; ++r) {
      const auto of_row = [&](float value) { return __shfl_sync(kFullWarp, value, r, 8); };
      const RowScale scale{of_row(own.shrink), of_row(own.origin), of_row(own.mean), of_row(own.inverse)};
      Eight values = widen((*this)[r]);
#pragma unroll
      for (int i = 0; i < kSquare; ++i) values[i] = fmaf(scale.normalized(values[i]), weights[i], shifts[i]);
      (*this)[r] = narrow<__half>(values);
      if (r >= rows_) words_[r] = {};
    }
  }

 private:
  __device__ __forceinline__ void load(const __half* matrix, uint4 (&to)[kSquare]) const {
    load_square(matrix + top_ * job_.cast.columns + column_, job_.cast.columns, rows_, to);
  }

  const Job& job_;
  int64_t top_;
  int64_t column_;
  int rows_;
  uint4 words_[kSquare];
};

template <bool kActivates>
__device__ __forceinline__ void cast_tile(const Job& job, unsigned tile, bool is_second_turn, OverflowFlag flag) {
  const Fp8Cast& cast = job.cast;
  const auto [across, down] = place_of_square();
  const int64_t top = int64_t{tile / job.across} * kTile;
  const int64_t left = int64_t{tile % job.across} * kTile;
  Square square(job, top + down * kSquare, left + across * kSquare);
  const RowScale scale = job.source == Source::kNorm ? square.own_scale() : RowScale{};
  Fp8Encoder<true> encoder(cast, is_second_turn);
  if (job.source == Source::kNorm) square.normalize(scale);
  if (kActivates && job.source == Source::kActivation) square.activate(flag);
  if (kActivates && job.source == Source::kDerivative)
    store_column_sums(square.take_derivative(), across, cast.columns - left,
                      job.partial_sums + top / kTile * cast.columns + left);
  Fp8Square codes;
  const auto encode = [&](bool in_e4m3) {
#pragma unroll
    for (int r = 0; r < kSquare; ++r) codes.rows[r] = encoder.encode(square[r], in_e4m3);
  };
  cast.format.is_e4m3() ? encode(true) : encode(false);
  if (encoder.writes()) store_codes(codes, cast, top + down * kSquare, left + across * kSquare);
  encoder.report(tile == 0 && threadIdx.x == 0);
}

// A first turn with no activation. It needs few registers, so many loads are under way.
__global__ void __launch_bounds__(kBlockThreads, 4) plain_cast_kernel(const __grid_constant__ Jobs jobs) {
  int i = 0;
  while (blockIdx.x >= jobs.at[i].end_tile) ++i;
  const Job& job = jobs.at[i];
  const unsigned tile = blockIdx.x - job.first_tile;
  // A lone matrix is mostly a weight, which can come into L2 while the kernel before this one ends. Two lines make a
  // row of the tile.
  const int64_t row = int64_t{tile / job.across} * kTile + threadIdx.x / 2;
  const int64_t column = int64_t{tile % job.across} * kTile + threadIdx.x % 2 * (kTile / 2);
  if (jobs.count == 1 && row < job.given_rows && column < job.cast.columns)
    prefetch_line(job.x + row * job.cast.columns + column);
  await_inputs();
  cast_tile<false>(job, tile, false, {});
}

__global__ void __launch_bounds__(kBlockThreads, 2)
    cast_kernel(const __grid_constant__ Jobs jobs, bool is_second_turn, OverflowFlag flag) {
  if (is_second_turn) {
    // The scales are older than the first turn. One block's wait keeps the kernels after this one behind that turn.
    bool has_work = false;
    for (int i = 0; i < jobs.count; ++i) has_work |= will_measure(jobs.at[i].cast);
    if (!has_work && blockIdx.x > 0) return;
  }
  await_inputs();
  unsigned tile = blockIdx.x;
  for (int i = 0; i < jobs.count; ++i) {
    const Job& job = jobs.at[i];
    if (is_second_turn) tile = job.cast.measures() ? job.first_tile + blockIdx.x : job.end_tile;
    for (; tile < job.end_tile; tile += gridDim.x) cast_tile<true>(job, tile - job.first_tile, is_second_turn, flag);
  }
}

__global__ void transpose_kernel(const uint8_t* from, int64_t pitch, unsigned tiles_across, Fp8Cast to) {
  const auto [across, down] = place_of_square();
  const int64_t top = int64_t{blockIdx.x / tiles_across} * kTile + down * kSquare;
  const int64_t column = int64_t{blockIdx.x % tiles_across} * kTile + across * kSquare;
  const int rows = rows_of_square(to, top, column);
  await_inputs();
  Fp8Square codes;
#pragma unroll
  for (int r = 0; r < kSquare; ++r)
    codes.rows[r] = r < rows ? *reinterpret_cast<const uint2*>(from + (top + r) * pitch + column) : uint2{};
  store_codes(codes, to, top, column);
}

Job job_of(const Fp8Job& given) {
  Job job{given.cast, given.matrix.numel() / given.cast.columns};
  Tensor x = given.matrix;
  if (const auto* pending = given.prologue ? std::get_if<Activation>(&*given.prologue) : nullptr) {
    job.source = pending->dy.defined() ? Source::kDerivative : Source::kActivation;
    job.dy = data_or_null<__half>(pending->dy);
    job.activation = pending->op;
    x = pending->x;
  } else if (given.prologue) {
    const auto& rows = std::get<NormalizedRows>(*given.prologue);
    job.source = Source::kNorm;
    job.scales = rows.scales.data<RowScale>();
    job.weight = data_or_null<float>(rows.weight);
    job.bias = data_or_null<float>(rows.bias);
    x = rows.x;
  }
  job.x = x.data<__half>();
  return job;
}

}  // namespace

void transpose_fp8(Cuda, const Tensor& from, int64_t first_column, const Tensor& to) {
  const Fp8Cast cast{.rows = from.size(0), .columns = to.size(0), .transposed = to.data<uint8_t>()};
  const auto across = static_cast<unsigned>(ceil_div(cast.columns, kTile));
  // A part of it, so that a profile counts what is read.
  const auto* start = from.alias({cast.rows, cast.columns}).data<uint8_t>() + first_column;
  launch(transpose_kernel, {across * static_cast<unsigned>(ceil_div(cast.rows, kTile))}, start, from.size(1), across,
         cast);
}

Tensor cast_to_fp8(Cuda cuda, std::span<const Fp8Job> jobs) {
  const Device device = jobs.front().matrix.device();
  Jobs first{};
  Jobs second{};
  Tensor partial_sums;
  for (const Fp8Job& given : jobs) {
    if (const auto* unit = given.prologue ? std::get_if<GatedUnit>(&*given.prologue) : nullptr) {
      cast_gated_unit(cuda, {.unit = *unit, .result = given.cast, .had_first_turn = given.had_first_turn});
      continue;
    }
    Job job = [&] {
      const auto counted = as_counted_unless(given.had_first_turn);
      return job_of(given);
    }();
    if (job.source == Source::kDerivative) {
      partial_sums = Tensor::empty({ceil_div(job.cast.rows, kTile), 1, job.cast.columns}, DType::kFloat32, device);
      job.partial_sums = partial_sums.data<float>();
    }
    if (!given.had_first_turn) first.add(job);
    second.add(job);
  }
  if (first.activate()) {
    launch(cast_kernel, {first.tiles}, first, false, overflow_flag(device));
  } else if (first.count > 0) {
    launch(plain_cast_kernel, {first.tiles}, first);
  }
  if (second.count > 0) launch(cast_kernel, {blocks_of_second_turn(second.tiles)}, second, true, overflow_flag(device));
  return partial_sums;
}

}  // namespace mezzo
