#include "mezzo/ops/resample/resample.h"

#include <numeric>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/resample/taps.h"

namespace mezzo {

namespace {

void check_size(std::string_view op, const Tensor& x, const Shape& size) {
  require(x.rank() == std::ssize(size) + 2 &&
              std::ranges::all_of(size, [](int64_t each) { return each >= 1 && each <= 1 << 24; }),
          "{}: {} is no size for the axes of {} between the batch and the channels", op, size, x.shape());
}

std::vector<Shape> adaptive_windows(int64_t length, int64_t count) {
  std::vector<Shape> windows(count);
  for (int64_t i = 0; i < count; ++i) {
    windows[i].resize(ceil_div((i + 1) * length, count) - i * length / count);
    std::iota(windows[i].begin(), windows[i].end(), i * length / count);
  }
  return windows;
}

}  // namespace

Tensor interpolate(const Tensor& x, const Shape& size, const InterpolateOptions& options) {
  check_size("interpolate", x, size);
  const bool is_nearest = options.mode == SamplingMode::kNearest;
  require(!is_nearest || (!options.align_corners && !options.antialias),
          "interpolate: align_corners and antialias are not for the nearest");
  Tensor y = x;
  for (int axis = x.rank() - 2; axis >= 1; --axis) {
    const auto length = static_cast<double>(x.size(axis));
    const auto count = static_cast<double>(size[axis - 1]);
    const double scale = !options.align_corners ? length / count : count > 1 ? (length - 1) / (count - 1) : 0;
    std::vector<double> places(size[axis - 1]);
    // PyTorch finds the nearest in FP32, and shifts by half a pixel whenever it averages.
    for (double i = 0; double& place : places)
      place = is_nearest                                    ? static_cast<float>(i++) * static_cast<float>(scale)
              : options.align_corners && !options.antialias ? i++ * scale
                                                            : (i++ + 0.5) * scale - 0.5;
    const Filter filter =
        options.antialias ? Filter{options.mode, -0.5, std::max(scale, 1.0), true} : Filter{options.mode};
    y = resample_along("interpolate", y, axis, taps_at(places, x.size(axis), filter));
  }
  return y;
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2 size) {
  check_size("adaptive_avg_pool2d", x, {size.height, size.width});
  Tensor y = x;
  for (const auto& [axis, count] : {std::pair(1, size.height), {2, size.width}}) {
    Taps taps;
    for (const Shape& window : adaptive_windows(x.size(axis), count)) {
      taps.emplace_back();
      for (const int64_t position : window) taps.back().push_back({position, 1 / static_cast<float>(window.size())});
    }
    y = resample_along("adaptive_avg_pool", y, axis, taps);
  }
  return y;
}

Tensor adaptive_max_pool2d(const Tensor& x, Size2 size) {
  check_size("adaptive_max_pool2d", x, {size.height, size.width});
  return max_of_positions(max_of_positions(x, 2, adaptive_windows(x.size(2), size.width)), 1,
                          adaptive_windows(x.size(1), size.height));
}

}  // namespace mezzo
