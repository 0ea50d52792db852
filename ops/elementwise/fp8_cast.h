// A cast to FP8, which the kernel that makes a matrix may do in place of storing it.

#pragma once

#include "mezzo/framework/amp/fp8.h"
#include "mezzo/framework/graph/light_ops.h"

namespace mezzo {

// FP8 Tensor Cores take rows of a multiple of this many bytes.
inline constexpr int64_t kFp8Multiple = 16;

// Writes an FP16 matrix, times its scale, as it is or transposed or both. It notes what it sees in `amax`.
// On a GPU it takes two turns. While the scale is trusted the first writes, and the second returns at once. Otherwise
// the first only measures.
struct Fp8Cast {
  MEZZO_PORTABLE bool is_wanted() const { return straight != nullptr || transposed != nullptr; }
  MEZZO_PORTABLE bool measures() const { return is_wanted() && (earlier == nullptr || !earlier->is_trusted()); }
  // Once the matrix has been measured, if it needs that.
  MEZZO_PORTABLE float scale() const { return format.scale_for(measures() ? amax->maximum : earlier->maximum); }

  int64_t rows;
  int64_t columns;
  Fp8Format format;
  const Fp8Scale* earlier;
  Fp8Amax* amax;
  uint8_t* straight;    // [rows, columns], if not null; columns are a multiple already
  uint8_t* transposed;  // [columns, rows padded], likewise
  float* inverse_scale;
};

// What a row norm keeps of a row. Its values are measured from the first, so that a constant row is exactly 0, and
// shrunk if their squares would overflow.
struct RowScale {
  MEZZO_PORTABLE float centred(float x) const { return (x * shrink - origin) - mean; }
  MEZZO_PORTABLE float normalized(float x) const { return centred(x) * inverse; }

  float shrink;
  float origin;
  float mean;
  float inverse;
  float share;  // of one element in the divisor's sum; 0 where epsilon is the divisor
};

// A row norm's result. Once the norm has run, a cast finds it from the norm's input as it loads.
struct NormalizedRows {
  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor scales;  // a RowScale for each row
};

}  // namespace mezzo
