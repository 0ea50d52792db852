#pragma once

#include <algorithm>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// How windows lie along one axis.
struct PoolAxis {
  int length;
  int size;
  int stride;
  int padding;

  constexpr int windows() const { return (length + 2 * padding - size) / stride + 1; }
  constexpr bool is_whole() const { return size == length && padding == 0; }
  constexpr int start_of(int window) const { return window * stride - padding; }
  // The positions inside a window.
  constexpr int begin_of(int window) const { return std::max(start_of(window), 0); }
  constexpr int end_of(int window) const { return std::min(start_of(window) + size, length); }
  // Beyond those after it that no window has.
  constexpr int end_of_gap(int window) const {
    return start_of(window + 1) + size > length + padding ? length : std::max(end_of(window), start_of(window + 1));
  }
};

struct PoolGeometry {
  PoolAxis rows;
  PoolAxis columns;

  constexpr int place_in(int p, int q, int h, int w) const {
    return (h - rows.start_of(p)) * columns.size + w - columns.start_of(q);
  }
  constexpr float share() const { return 1 / (static_cast<float>(rows.size) * static_cast<float>(columns.size)); }
};

// The first of equal values wins, as does any NaN.
constexpr bool displaces(float value, float best) { return value > best || value != value; }

// `winners` holds each maximum's place in its window; where it is undefined, the pool takes the mean, in FP32.
struct Pooling {
  PoolGeometry geometry;
  Tensor x;
  Tensor winners;
  Tensor out;
  bool checks = false;  // for a maximum: it raises the overflow flag unless all of x is finite
};
void pool(Cpu, const Pooling& pooling);
void pool(Cuda, const Pooling& pooling);

inline bool is_mean_of_samples(const PoolGeometry& geometry, const Tensor& winners) {
  return !winners.defined() && geometry.rows.is_whole() && geometry.columns.is_whole();
}

// Reads each window's winner from x.
struct WinnersPass {
  constexpr void at(int64_t i) const {
    const auto& [rows, columns] = geometry;
    const int64_t window = i / channels;
    const int64_t image = window / columns.windows() / rows.windows();
    const int row =
        rows.start_of(static_cast<int>(window / columns.windows() % rows.windows())) + winners[i] / columns.size;
    const int column = columns.start_of(static_cast<int>(window % columns.windows())) + winners[i] % columns.size;
    out[i] = x[((image * rows.length + row) * columns.length + column) * channels + i % channels];
  }

  PoolGeometry geometry;
  int64_t channels;
  const float* x;
  const uint8_t* winners;
  float* out;
  int64_t size;
};

// Each input gathers from its windows, so nothing is added atomically.
void unpool(Cpu, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx);
void unpool(Cuda, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx);

}  // namespace mezzo
