// The one GEMM that the CPU's matmuls and convolutions are made of.

#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "mezzo/framework/tensor/elements.h"

namespace mezzo {

using Offsets = std::span<const int64_t>;

// 0, step, 2 * step and so on.
std::vector<int64_t> evenly_spaced(int64_t count, int64_t step);

// The left operand. Its element (i, k) is data[rows[i] + inner[k]], so an image's patches need no copy.
struct GatheredMatrix {
  const float* data;
  Offsets rows;
  Offsets inner;
};

// The result, whose row i begins at data[rows[i]].
struct ScatteredRows {
  float* data;
  Offsets rows;
};

// A few columns of the right operand, as floats in the order that the GEMM reads them.
class Panel {
 public:
  static constexpr int64_t kMostColumns = 64;
  static constexpr int64_t kLanes = 16;
  struct alignas(64) Line : std::array<float, kLanes> {};

  // Element (k, j) is from[first + rows[k] + j].
  static Panel of_rows(const Elements& from, int64_t first, Offsets rows, int64_t columns);
  // Element (k, j) is from[first + j * inner + k].
  static Panel of_columns(const Elements& from, int64_t first, int64_t inner, int64_t columns);

  int64_t columns() const { return columns_; }
  // The lines of this column's strip, one for each k.
  const Line* strip_of(int64_t column) const { return lines_.get() + column / kLanes * inner_; }

 private:
  void resize(int64_t inner, int64_t columns);

  int64_t inner_ = 0;
  int64_t columns_ = 0;
  std::unique_ptr<Line[]> lines_;
};

enum class VectorUnit : uint8_t { kAvx2, kAvx512 };
VectorUnit widest_vector_unit();

// out += a * b, on the calling thread. Each sum is taken in the order of k, so both units give the same bits.
void mma_sync(const GatheredMatrix& a, const Panel& b, ScatteredRows out, VectorUnit unit = widest_vector_unit());

}  // namespace mezzo
