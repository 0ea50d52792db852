#pragma once

#include <array>

#include "mezzo/ops/shape/shape.h"

namespace mezzo {

// From [batch, length, width] to [batch, heads, length, width / heads], and back.
inline Tensor split_heads(const Tensor& x, int64_t heads) {
  return transpose(reshape(x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
}

inline Tensor join_heads(const Tensor& x) {
  return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), x.size(1) * x.size(3)});
}

// The queries, keys and values that lie side by side in one projection.
inline std::array<Tensor, 3> split_projection(const Tensor& projected, int64_t heads) {
  const int64_t width = projected.size(2) / 3;
  const auto part = [&](int64_t i) { return split_heads(slice(projected, 2, i * width, (i + 1) * width), heads); };
  return {part(0), part(1), part(2)};
}

}  // namespace mezzo
