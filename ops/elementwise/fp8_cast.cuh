// One thread's part in a cast to FP8, for every kernel that does one.

#pragma once

#include <cuda_fp8.h>

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/fp8_cast.h"

namespace mezzo {

using Halves = Pack<__half, kPackSize>;

__device__ __forceinline__ const Halves& as_halves(const uint4& words) {
  return reinterpret_cast<const Halves&>(words);
}

// Without FP8 instructions this is long, and never runs.
#if __CUDA_ARCH__ < 890
__noinline__
#endif
    inline __device__ uint32_t encode_four(float4 values, bool in_e4m3) {
  return in_e4m3 ? __nv_fp8x4_e4m3(values).__x : __nv_fp8x4_e5m2(values).__x;
}

// Inf becomes NaN, which no cast saturates and no maximum takes.
__device__ __forceinline__ Halves without_inf(Halves values) {
#pragma unroll
  for (int i = 0; i < kPackSize / 2; ++i) {
    __half2& two = reinterpret_cast<__half2*>(&values)[i];
    two = __hfma2(two, __half2{}, two);
  }
  return values;
}

// It rounds once, from the exact product of a value and the scale.
__device__ __forceinline__ uint2 encode_scaled(const Halves& values, float scale, bool in_e4m3) {
  float2 wide[kPackSize / 2];
#pragma unroll
  for (int i = 0; i < kPackSize / 2; ++i) {
    const __half2 two = reinterpret_cast<const __half2*>(&values)[i];
    wide[i] = {__low2float(two) * scale, __high2float(two) * scale};
  }
  return {encode_four({wide[0].x, wide[0].y, wide[1].x, wide[1].y}, in_e4m3),
          encode_four({wide[2].x, wide[2].y, wide[3].x, wide[3].y}, in_e4m3)};
}

// Whole blocks have one each, or else whole warps. Make it while the loads of the values are under way.
template <bool kInBlocks>
class Fp8Encoder {
 public:
  __device__ __forceinline__ Fp8Encoder(const Fp8Cast& cast, bool is_second_turn)
      : cast_(cast), is_second_turn_(is_second_turn), writes_(cast.is_wanted() && cast.measures() == is_second_turn) {
    // The second turn takes its scale from the maximum, and so leaves it alone.
    if (cast.is_wanted() && !is_second_turn && (kInBlocks ? threadIdx.x : threadIdx.x % kWarpSize) == 0)
      known_ = __ldcg(&cast.amax->maximum);
    scale_ = writes_ ? cast.scale() : 1;
    limit_ = __half2half2(__float2half_rd(cast.format.largest / scale_));
  }

  // In this turn.
  __device__ __forceinline__ bool writes() const { return writes_; }

  __device__ __forceinline__ uint2 encode(const Halves& given, bool in_e4m3) {
    const Halves values = without_inf(given);
#pragma unroll
    for (int i = 0; i < kPackSize / 2; ++i) {
      const __half2 sizes = __habs2(reinterpret_cast<const __half2*>(&values)[i]);
      largest_ = __hmax2(largest_, sizes);
      clipped_ = __dp4a(static_cast<int>(__hgt2_mask(sizes, limit_)), 0x00FF00FF, clipped_);  // -1 times -1
    }
    return encode_scaled(values, scale_, in_e4m3);
  }

  // At the end. One thread of the turn is its `leader`.
  __device__ __forceinline__ void report(bool leader) const {
    Fp8Amax* amax = cast_.amax;
    if (!is_second_turn_) {
      float own = fmaxf(__low2float(largest_), __high2float(largest_));
      if constexpr (kInBlocks) {
        own = block_reduce(own, [](float a, float b) { return fmaxf(a, b); });
      } else {
        for (int step = kWarpSize / 2; step > 0; step /= 2) own = fmaxf(own, __shfl_xor_sync(kFullWarp, own, step));
      }
      // Floats that are not negative have the order of their bits.
      if (own > known_) atomicMax(reinterpret_cast<int*>(&amax->maximum), __float_as_int(own));
    }
    if (!writes_) return;
    // Whole numbers, so the order of the atomics does not show below 2^24.
    if (clipped_ > 0) atomicAdd(&amax->clipped, static_cast<float>(clipped_));
    if (!leader) return;
    amax->count += static_cast<float>(cast_.rows * cast_.columns);
    *cast_.inverse_scale = 1 / scale_;
  }

 private:
  const Fp8Cast& cast_;
  bool is_second_turn_;
  bool writes_;
  float known_ = INFINITY;  // the maximum so far, for the thread that may raise it
  float scale_;
  __half2 limit_;
  __half2 largest_{};
  int clipped_ = 0;
};

// The codes of 8 rows by 8 columns, which a thread transposes in registers. A warp's squares are 4 down by 8
// across. Rows beyond the matrix must hold zeros.
struct Fp8Square {
  __device__ __forceinline__ void store_straight(const Fp8Cast& cast, int64_t top, int64_t column) const {
    const int64_t count = cast.straight != nullptr && column < cast.columns ? cast.rows - top : 0;
    uint8_t* to = cast.straight + top * cast.columns + column;
#pragma unroll
    for (int r = 0; r < kPackSize; ++r, to += cast.columns) {
      if (r < count) *reinterpret_cast<uint2*>(to) = rows[r];
    }
  }

  // Calls put(i, the codes of column i).
  template <class Put>
  __device__ __forceinline__ void each_column(Put put) const {
    const auto put_four = [&](int first, uint4 upper, uint4 lower) {
      const uint2 columns[] = {{upper.x, lower.x}, {upper.y, lower.y}, {upper.z, lower.z}, {upper.w, lower.w}};
#pragma unroll
      for (int i = 0; i < 4; ++i) put(first + i, columns[i]);
    };
    put_four(0, turned(rows[0].x, rows[1].x, rows[2].x, rows[3].x), turned(rows[4].x, rows[5].x, rows[6].x, rows[7].x));
    put_four(4, turned(rows[0].y, rows[1].y, rows[2].y, rows[3].y), turned(rows[4].y, rows[5].y, rows[6].y, rows[7].y));
  }

  // The transpose of four rows of four bytes.
  __device__ __forceinline__ static uint4 turned(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
    const uint2 upper{__byte_perm(a, b, 0x5140), __byte_perm(a, b, 0x7362)};
    const uint2 lower{__byte_perm(c, d, 0x5140), __byte_perm(c, d, 0x7362)};
    return {__byte_perm(upper.x, lower.x, 0x5410), __byte_perm(upper.x, lower.x, 0x7632),
            __byte_perm(upper.y, lower.y, 0x5410), __byte_perm(upper.y, lower.y, 0x7632)};
  }

  uint2 rows[kPackSize];
};

// Adds up the sums of the columns of such a warp's squares, in a fixed order. Every lane gets the result.
__device__ __forceinline__ void add_down_squares(Floats<kPackSize>& sums) {
#pragma unroll
  for (int i = 0; i < kPackSize; ++i) {
    for (int step = 8; step < kWarpSize; step *= 2) sums[i] += __shfl_xor_sync(kFullWarp, sums[i], step);
  }
}

}  // namespace mezzo
