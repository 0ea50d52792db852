#include "mezzo/framework/runtime/util/require.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/scattering.h"
#include "mezzo/ops/resample/resample.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// For each sample: a pixel along one axis, and its weight.
struct GridTap {
  Tensor pixel;
  Tensor weight;
};

Tensor brought_inside(const Tensor& place, float length, const GridSampleOptions& options) {
  const float low = options.align_corners ? 0 : -0.5F;
  const float span = length - 1 - 2 * low;
  if (options.padding != GridPadding::kReflection || span == 0) return clamp(place, 0, length - 1);
  const Tensor from_low = place - low;
  return clamp(span - abs(from_low - floor(from_low / (2 * span)) * (2 * span) - span) + low, 0, length - 1);
}

std::vector<GridTap> grid_taps(const Tensor& coordinate, int64_t size, const GridSampleOptions& options) {
  constexpr float kCubic = -0.75F;
  const auto length = static_cast<float>(size);
  Tensor place = options.align_corners ? (coordinate + 1) * ((length - 1) / 2) : ((coordinate + 1) * length - 1) / 2;
  if (options.padding != GridPadding::kZeros && options.mode != SamplingMode::kCubic)
    place = brought_inside(place, length, options);
  const Tensor below = floor(place.detach());
  const Tensor t = place - below;
  const auto near = [](const Tensor& d) { return (d * (kCubic + 2) - (kCubic + 3)) * d * d + 1; };
  const auto far = [](const Tensor& d) { return (((d - 5) * d + 8) * d - 4) * kCubic; };
  std::vector<GridTap> taps = {{below, 1 - t}, {below + 1, t}};
  if (options.mode == SamplingMode::kNearest) taps = {{round(place.detach()), t * 0 + 1}};
  if (options.mode == SamplingMode::kCubic)
    taps = {{below - 1, far(t + 1)}, {below, near(t)}, {below + 1, near(1 - t)}, {below + 2, far(2 - t)}};
  for (auto& [pixel, weight] : taps) {
    if (options.padding == GridPadding::kZeros) weight = weight * (pixel >= 0) * (pixel < length);
    pixel = brought_inside(pixel, length, options).to(DType::kInt64);
  }
  return taps;
}

// `pixels` has the indices for x's first axes.
Tensor blended(const Tensor& x, const std::vector<std::vector<GridTap>>& taps, std::vector<Tensor> pixels) {
  if (pixels.size() > taps.size()) return pick_by_indices(x, pixels);
  const std::vector<GridTap>& own = taps[pixels.size() - 1];
  pixels.emplace_back();
  Tensor total;
  for (const auto& [pixel, weight] : own) {
    pixels.back() = select(pixel, -1, 0);
    const Tensor term = blended(x, taps, pixels) * weight;
    total = total.defined() ? total + term : term;
  }
  return total;
}

}  // namespace

Tensor grid_sample(const Tensor& x, const Tensor& grid, const GridSampleOptions& options) {
  const int axes = x.rank() - 2;
  require(axes >= 1 && axes <= 3 && x.numel() > 0 && grid.rank() == x.rank() && grid.size(0) == x.size(0) &&
              grid.size(-1) == axes,
          "grid_sample: shapes {} and {} must be [batch, ..., channels] and [batch, ..., axes], with 1 to 3 axes",
          x.shape(), grid.shape());
  const Tensor wide = cast(grid, DType::kFloat32);
  std::vector<std::vector<GridTap>> taps;
  for (int axis = 1; axis <= axes; ++axis)
    taps.push_back(grid_taps(slice(wide, -1, axes - axis, axes - axis + 1), x.size(axis), options));
  Shape batch(axes + 1, 1);
  batch[0] = x.size(0);
  return blended(x, taps, {reshape(arange(0, static_cast<double>(x.size(0)), 1, x.device()), batch)});
}

}  // namespace mezzo
