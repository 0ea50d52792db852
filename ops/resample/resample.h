#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// These take [batch, ..., channels], with any number of axes between.

enum class SamplingMode : uint8_t { kNearest, kLinear, kCubic };

struct InterpolateOptions {
  SamplingMode mode = SamplingMode::kNearest;
  bool align_corners = false;
  bool antialias = false;
};

Tensor interpolate(const Tensor& x, const Shape& size, const InterpolateOptions& options = {});

enum class GridPadding : uint8_t { kZeros, kBorder, kReflection };

struct GridSampleOptions {
  SamplingMode mode = SamplingMode::kLinear;
  GridPadding padding = GridPadding::kZeros;
  bool align_corners = false;
};

// x at the places of `grid`, [batch, ..., axes]. Its coordinates go from -1 to 1, and that of the last axis comes
// first.
Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options = {});

// Over [batch, height, width, channels].
Tensor adaptive_avg_pool2d(const Tensor& x, Size2 size);
Tensor adaptive_max_pool2d(const Tensor& x, Size2 size);

}  // namespace mezzo
