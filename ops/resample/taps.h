#pragma once

#include <compare>
#include <optional>
#include <vector>

#include "mezzo/framework/tensor/any_elements.h"
#include "mezzo/ops/resample/resample.h"

namespace mezzo {

// A sparse linear map along one axis: the weights that each output gives to a few inputs. Interpolation and uneven
// pools are such maps along each axis in turn.

struct Tap {
  auto operator<=>(const Tap&) const = default;

  int64_t input;
  float weight;
};
using Taps = std::vector<std::vector<Tap>>;

// On the tape. It adds up in FP32, and keeps x's type.
Tensor resample_along(std::string_view op, const Tensor& x, int axis, const Taps& taps);

struct Filter {
  // At that distance from the sample.
  double weight(double distance) const;

  SamplingMode kernel;
  double cubic_coefficient = -0.75;
  // Above 1, it averages as it shrinks.
  double stretch = 1;
  // Taps beyond the ends are dropped. Otherwise they read the edge.
  bool excludes_outside = false;
};

// For outputs at those places of an input of that length. The nearest is found by rounding down.
Taps taps_at(const std::vector<double>& places, int64_t length, const Filter& filter);

struct Windows {
  int64_t count(int64_t length) const;

  int64_t size;
  int64_t stride;
  int64_t before;
  int64_t after;
  int64_t dilation = 1;
  bool ceil_mode = false;
};

// The largest of each row's inputs.
Tensor max_of_positions(const Tensor& x, int axis, std::vector<Shape> rows);

// Pools along one axis, for windows that the tuned kernels do not take.
Tensor mean_of_windows(const Tensor& x, int axis, const Windows& windows, bool counts_padding);
Tensor max_of_windows(const Tensor& x, int axis, const Windows& windows);

struct ResamplePass {
  MEZZO_PORTABLE void at(int64_t i) const {
    const int64_t row = i / width;
    const int64_t first = row / outputs * inputs * width + i % width;
    float total = 0;
    for (int64_t tap = starts[row % outputs]; tap < starts[row % outputs + 1]; ++tap)
      total += taps[tap].weight * x.get<float>(first + taps[tap].input * width);
    out.set(i, total);
  }

  int64_t inputs;
  int64_t outputs;
  int64_t width;
  const int64_t* starts;
  const Tap* taps;
  AnyElements x;
  AnyElements out;
  int64_t size;
};

}  // namespace mezzo
