#pragma once

#include "mezzo/framework/amp/fp8.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {

// FP8 Tensor Cores take rows of a multiple of this many bytes.
inline constexpr int64_t kFp8Multiple = 16;

// Bytes [rows, inner], with zeros that pad each row. They stand for their values times the FP32 scalar.
struct Fp8Rows {
  Tensor bytes;
  Tensor inverse_scale;
  Fp8Format format;
};

// Writes an FP16 matrix, times its scale, as it is or transposed or both. It notes what it sees in `sighting`.
struct Fp8Cast {
  MEZZO_PORTABLE bool measures() const { return earlier == nullptr || !earlier->is_trusted(); }
  // Once the matrix has been measured, if it needs that.
  MEZZO_PORTABLE float scale() const { return format.scale_for(measures() ? sighting->maximum : earlier->maximum); }

  int64_t rows;
  int64_t columns;
  Fp8Format format;
  const Fp8Scale* earlier;
  Fp8Sighting* sighting;
  uint8_t* straight;    // [rows, columns], if not null; columns are a multiple already
  uint8_t* transposed;  // [columns, rows padded], likewise
  float* inverse_scale;
};
// If it ran an activation's backward pass in place of the matrix's recipe, it returns the partial sums of its columns.
Tensor cast_to_fp8(Cpu, const Fp8Cast& cast, const Tensor& matrix);
Tensor cast_to_fp8(Cuda, const Fp8Cast& cast, const Tensor& matrix);

// out = a * transpose(b) + bias, in FP16. At most one of them is E5M2.
void multiply_fp8(Cpu, const Fp8Rows& a, const Fp8Rows& b, const Tensor& out, const Tensor& bias);
void multiply_fp8(Cuda, const Fp8Rows& a, const Fp8Rows& b, const Tensor& out, const Tensor& bias);

inline Gemm problem_of(const Fp8Rows& a, const Fp8Rows& b) {
  return {a.bytes.size(0), b.bytes.size(0), a.bytes.size(1), false, true, false};
}

}  // namespace mezzo
