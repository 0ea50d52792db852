#include <immintrin.h>

#include <algorithm>
#include <cstring>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/ops/matmul/panel.h"

namespace mezzo {
namespace {

// Vectors pass by reference, because the callers are compiled for AVX2 until they are inlined.
struct Avx2 {
  using Vector = __m256;
  static constexpr int64_t kLanes = 8;
  static void mma_sync(Vector& sum, float a, const float* b) {
    sum = _mm256_fmadd_ps(_mm256_set1_ps(a), _mm256_load_ps(b), sum);
  }
  static void add_to(float* out, const Vector& sum, int64_t count) {
    if (count >= kLanes) return _mm256_storeu_ps(out, _mm256_loadu_ps(out) + sum);
    const __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    _mm256_maskstore_ps(out, mask, _mm256_maskload_ps(out, mask) + sum);
  }
};

struct Avx512 {
  using Vector = __m512;
  static constexpr int64_t kLanes = 16;
  [[gnu::target("avx512f")]] static void mma_sync(Vector& sum, float a, const float* b) {
    sum = _mm512_fmadd_ps(_mm512_set1_ps(a), _mm512_load_ps(b), sum);
  }
  [[gnu::target("avx512f")]] static void add_to(float* out, const Vector& sum, int64_t count) {
    if (count >= kLanes) return _mm512_storeu_ps(out, _mm512_loadu_ps(out) + sum);
    const __mmask16 mask = (1 << count) - 1;
    _mm512_mask_storeu_ps(out, mask, _mm512_maskz_loadu_ps(mask, out) + sum);
  }
};

// The terms that are summed in registers. Their part of a panel stays in the cache, and short sums lose fewer bits.
constexpr int64_t kTermsAtOnce = 128;

constexpr int64_t kSquare = Avx2::kLanes;

struct SquareRow {
  __m256 values;
};

// Of rows that are kTermsAtOnce apart. The loads swap the quadrants, and leave a 4x4 transpose in each half.
std::array<SquareRow, kSquare> transposed_square(const float* rows) {
  std::array<SquareRow, kSquare> square;
  for (int64_t half = 0; half < kSquare; half += 4) {
    __m256 in[4];
    for (int64_t i = 0; i < 4; ++i)
      in[i] = _mm256_loadu2_m128(rows + (i + 4) * kTermsAtOnce + half, rows + i * kTermsAtOnce + half);
    const __m256 pairs[] = {_mm256_unpacklo_ps(in[0], in[1]), _mm256_unpacklo_ps(in[2], in[3]),
                            _mm256_unpackhi_ps(in[0], in[1]), _mm256_unpackhi_ps(in[2], in[3])};
    for (int64_t i = 0; i < 4; i += 2) {
      square[half + i] = {_mm256_shuffle_ps(pairs[i], pairs[i + 1], 0x44)};
      square[half + i + 1] = {_mm256_shuffle_ps(pairs[i], pairs[i + 1], 0xEE)};
    }
  }
  return square;
}

// Some columns of a GEMM, over some of its terms.
struct GemmPart {
  const GatheredMatrix& a;
  const Panel& b;
  ScatteredRows out;
  int64_t first_column;
  int64_t first_term;
  int64_t end_term;
};

template <class Unit, int kRows, int kVectors>
void add_tile(const GemmPart& part, int64_t first_row) {
  const float* rows[kRows];
  const float* columns[kVectors];
  typename Unit::Vector sums[kRows][kVectors] = {};
  for (int i = 0; i < kRows; ++i) rows[i] = part.a.data + part.a.rows[first_row + i];
  for (int j = 0; j < kVectors; ++j) {
    const int64_t column = part.first_column + j * Unit::kLanes;
    columns[j] = reinterpret_cast<const float*>(part.b.strip_of(column)) + column % Panel::kLanes;
  }
  const int64_t* inner = part.a.inner.data();
#pragma GCC unroll 2
  for (int64_t k = part.first_term; k < part.end_term; ++k) {
#pragma GCC unroll 8
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) Unit::mma_sync(sums[i][j], rows[i][inner[k]], columns[j] + k * Panel::kLanes);
    }
  }
  // Read once, since a vector's store could alias any of these.
  const int64_t left = part.b.columns() - part.first_column;
  float* const first_column = part.out.data + part.first_column;
  const int64_t* const starts = &part.out.rows[first_row];
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    float* out = first_column + starts[i];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j)
      Unit::add_to(out + j * Unit::kLanes, sums[i][j], j + 1 < kVectors ? Unit::kLanes : left - j * Unit::kLanes);
  }
}

template <class Unit, int kRows, int kVectors>
void add_tiles(const GemmPart& part, int64_t row = 0) {
  for (; row + kRows <= std::ssize(part.a.rows); row += kRows) add_tile<Unit, kRows, kVectors>(part, row);
  if constexpr (kRows > 1) add_tiles<Unit, (kRows + 2) / 3, kVectors>(part, row);
}

// A tile has as many sums as the unit's registers hold.
[[gnu::flatten]] void add_with_avx2(GemmPart part) {
  for (; part.first_column + Avx2::kLanes < part.b.columns(); part.first_column += 2 * Avx2::kLanes)
    add_tiles<Avx2, 6, 2>(part);
  if (part.first_column < part.b.columns()) add_tiles<Avx2, 8, 1>(part);
}

[[gnu::flatten, gnu::target("avx512f")]] void add_with_avx512(const GemmPart& part) {
  switch (ceil_div(part.b.columns(), Avx512::kLanes)) {
    case 1:
      return add_tiles<Avx512, 8, 1>(part);
    case 2:
      return add_tiles<Avx512, 8, 2>(part);
    case 3:
      return add_tiles<Avx512, 8, 3>(part);
    default:
      return add_tiles<Avx512, 6, 4>(part);
  }
}

}  // namespace

std::vector<int64_t> evenly_spaced(int64_t count, int64_t step) {
  std::vector<int64_t> offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * step;
  return offsets;
}

void Panel::resize(int64_t inner, int64_t columns) {
  inner_ = inner;
  columns_ = columns;
  lines_ = std::make_unique_for_overwrite<Line[]>(ceil_div(columns, kLanes) * inner);
  if (columns % kLanes != 0) std::fill_n(lines_.get() + columns / kLanes * inner, inner, Line{});
}

Panel Panel::of_rows(const Elements& from, int64_t first, Offsets rows, int64_t columns) {
  Panel panel;
  panel.resize(std::ssize(rows), columns);
  constexpr int64_t kRowsAhead = 8;
  std::array<Line, kMostColumns / kLanes> row{};
  for (int64_t k = 0; k < panel.inner_; ++k) {
    if (k + kRowsAhead < panel.inner_) from.prefetch(first + rows[k + kRowsAhead], columns);
    from.read(first + rows[k], {reinterpret_cast<float*>(row.data()), static_cast<size_t>(columns)});
    for (int64_t strip = 0; strip * kLanes < columns; ++strip) panel.lines_[strip * panel.inner_ + k] = row[strip];
  }
  return panel;
}

Panel Panel::of_columns(const Elements& from, int64_t first, int64_t inner, int64_t columns) {
  Panel panel;
  panel.resize(inner, columns);
  alignas(Line) float terms[kSquare][kTermsAtOnce] = {};
  for (int64_t j = 0; j < columns; j += kSquare) {
    for (int64_t k = 0; k < inner; k += kTermsAtOnce) {
      const int64_t count = std::min(kTermsAtOnce, inner - k);
      for (int64_t i = 0; i < kSquare; ++i) {
        const std::span row = std::span(terms[i]).first(count);
        j + i < columns ? from.read(first + (j + i) * inner + k, row) : void(std::ranges::fill(row, 0));
      }
      from.prefetch(first + (j + kSquare) * inner + k * kSquare, count * kSquare);
      Line* lines = &panel.lines_[j / kLanes * inner + k];
      for (int64_t i = 0; i < count; i += kSquare) {
        const std::array square = transposed_square(&terms[0][i]);
#pragma GCC unroll 8
        for (int64_t term = 0; term < kSquare; ++term) {
          if (i + term < count) _mm256_store_ps(&lines[i + term][j % kLanes], square[term].values);
        }
      }
    }
  }
  return panel;
}

VectorUnit widest_vector_unit() { return __builtin_cpu_supports("avx512f") ? VectorUnit::kAvx512 : VectorUnit::kAvx2; }

void mma_sync(const GatheredMatrix& a, const Panel& b, ScatteredRows out, VectorUnit unit) {
  const int64_t inner = std::ssize(a.inner);
  const int64_t step = inner == 0 ? 1 : ceil_div(inner, std::max<int64_t>(inner / kTermsAtOnce, 1));
  for (int64_t k = 0; k < inner; k += step) {
    const GemmPart part{a, b, out, 0, k, std::min(k + step, inner)};
    unit == VectorUnit::kAvx512 ? add_with_avx512(part) : add_with_avx2(part);
  }
}

}  // namespace mezzo
