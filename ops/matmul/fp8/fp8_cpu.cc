#include <array>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/matmul/fp8/kernels.h"

namespace mezzo {
namespace {

// Calls `work` with each row tile of kFp8Multiple rows, and adds up the amaxes that it returns.
template <class Work>
Fp8Amax over_row_tiles(const Fp8Cast& cast, const Tensor& matrix, Work work) {
  const Elements source(matrix);
  std::vector<Fp8Amax> row_tiles(ceil_div(cast.rows, kFp8Multiple));
  parallel_for(std::ssize(row_tiles), 1, [&](int64_t row_tile, int64_t) {
    const int64_t first = row_tile * kFp8Multiple;
    const int64_t count = std::min(kFp8Multiple, cast.rows - first) * cast.columns;
    const int64_t start = std::min(first * cast.columns, matrix.numel());
    std::vector<float> values = source.read(start, std::min(count, matrix.numel() - start));
    values.resize(count);
    row_tiles[row_tile] = work(first, values);
  });
  Fp8Amax total = *cast.amax;
  for (const Fp8Amax& row_tile : row_tiles)
    total = {std::max(total.maximum, row_tile.maximum), total.clipped + row_tile.clipped, total.count + row_tile.count};
  return total;
}

float largest_finite(const std::vector<float>& values) {
  float largest = 0;
  for (const float value : values) largest = is_finite(value) ? std::max(largest, std::abs(value)) : largest;
  return largest;
}

Tensor decoded(const Fp8Rows& rows) {
  std::array<float, 256> values{};
  const float inverse_scale = *rows.inverse_scale.data<float>();
  for (size_t code = 0; code < values.size(); ++code)
    values[code] = rows.format.decode(static_cast<uint8_t>(code)) * inverse_scale;
  Tensor result = Tensor::empty(rows.bytes.shape());
  const auto* from = rows.bytes.data<uint8_t>();
  auto* to = result.data<float>();
  parallel_for(result.numel(), 1 << 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) to[i] = values[from[i]];
  });
  return result;
}

void cast_matrix(const Fp8Cast& cast, const Tensor& matrix) {
  if (cast.measures()) {
    *cast.amax = over_row_tiles(
        cast, matrix, [](int64_t, const std::vector<float>& values) { return Fp8Amax{largest_finite(values)}; });
  }
  const float scale = cast.scale();
  *cast.inverse_scale = 1 / scale;
  const int64_t pitch = round_up(cast.rows, kFp8Multiple);
  *cast.amax = over_row_tiles(cast, matrix, [&](int64_t first, const std::vector<float>& values) {
    std::vector<uint8_t> codes(kFp8Multiple * cast.columns);
    int64_t clipped = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      codes[i] = cast.format.encode(values[i] * scale);
      clipped += is_finite(values[i]) && std::abs(values[i] * scale) > cast.format.largest ? 1 : 0;
    }
    if (cast.straight != nullptr) std::copy_n(codes.begin(), values.size(), cast.straight + first * cast.columns);
    for (int64_t column = 0; cast.transposed != nullptr && column < cast.columns; ++column) {
      for (int64_t row = 0; row < kFp8Multiple; ++row)
        cast.transposed[column * pitch + first + row] = codes[row * cast.columns + column];
    }
    return Fp8Amax{largest_finite(values), static_cast<float>(clipped), static_cast<float>(values.size())};
  });
}

}  // namespace

Tensor cast_to_fp8(Cpu, std::span<const Fp8Job> jobs) {
  for (const Fp8Job& job : jobs) cast_matrix(job.cast, job.matrix);
  return {};
}

void transpose_fp8(Cpu, const Tensor& from, int64_t first_column, const Tensor& to) {
  const int64_t rows = from.size(0);
  const int64_t pitch = from.size(1);
  const int64_t length = to.size(1);
  const auto* source = from.data<uint8_t>() + first_column;
  auto* target = to.data<uint8_t>();
  parallel_for(to.size(0), kFp8Multiple, [&](int64_t begin, int64_t end) {
    for (int64_t row = 0; row < length; ++row) {
      for (int64_t column = begin; column < end; ++column)
        target[column * length + row] = row < rows ? source[row * pitch + column] : 0;
    }
  });
}

void multiply_fp8(Cpu cpu, const Fp8Operands& operands, const Tensor& out, const Tensor& bias, const Tensor&) {
  gemm(cpu, problem_of(operands), decoded(operands.a), decoded(operands.b), out, bias);
}

}  // namespace mezzo
