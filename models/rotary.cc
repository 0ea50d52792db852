#include "mezzo/models/rotary.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// From 0 for a frequency that is divided by the factor to 1 for one that stays.
double share_unscaled(const RotaryOptions& options, int64_t pair, int64_t width, double frequency) {
  const double most_turns = static_cast<double>(options.original_context) / (2 * std::numbers::pi);
  if (options.scaling == RotaryOptions::Scaling::kLlama3)
    return std::clamp((most_turns * frequency - options.few_turns) / (options.many_turns - options.few_turns), 0.0,
                      1.0);
  if (options.scaling != RotaryOptions::Scaling::kYarn) return options.scaling == RotaryOptions::Scaling::kNone ? 1 : 0;
  const auto size = static_cast<double>(width);
  const auto pair_with = [&](double turns) {
    return size / 2 * std::log(most_turns / turns) / std::log(options.theta);
  };
  const double first = std::max(std::floor(pair_with(options.many_turns)), 0.0);
  const double last = std::min(std::ceil(pair_with(options.few_turns)), size - 1);
  return 1 - std::clamp((static_cast<double>(pair) - first) / std::max(last - first, 1e-3), 0.0, 1.0);
}

}  // namespace

Tensor Rotation::operator()(const Tensor& x) const {
  const int64_t half = x.size(3) / 2;
  return x * cosines + concatenate({slice(x, 3, half, 2 * half), slice(x, 3, 0, half)}, 3) * sines;
}

RotaryTables::RotaryTables(const RotaryOptions& options, int64_t width)
    : gain_(static_cast<float>(options.attention_factor)) {
  for (int64_t pair = 0; pair < width / 2; ++pair) {
    const double frequency = std::pow(options.theta, -2 * static_cast<double>(pair) / static_cast<double>(width));
    frequencies_.push_back(static_cast<float>(
        std::lerp(frequency / options.factor, frequency, share_unscaled(options, pair, width, frequency))));
  }
}

Rotation RotaryTables::at(int64_t first, int64_t length, Device device) {
  const auto rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(first + length));
  const int64_t half = std::ssize(frequencies_);
  Rotation& table = tables_[{device.name(), rows}];
  if (!table.sines.defined()) {
    std::vector<float> cosines;
    std::vector<float> sines;
    for (int64_t position = 0; position < rows; ++position) {
      for (int64_t i = 0; i < 2 * half; ++i) {
        const float angle = static_cast<float>(position) * frequencies_[i % half];
        cosines.push_back(std::cos(angle) * gain_);
        sines.push_back(std::sin(i < half ? -angle : angle) * gain_);
      }
    }
    table = {Tensor::from_values(cosines, {rows, 1, 2 * half}, DType::kFloat32, device),
             Tensor::from_values(sines, {rows, 1, 2 * half}, DType::kFloat32, device)};
  }
  return {slice(table.cosines, 0, first, first + length), slice(table.sines, 0, first, first + length)};
}

}  // namespace mezzo
