#include <algorithm>
#include <cmath>

#include "mezzo/framework/data/image.h"

namespace mezzo {
namespace {

// The source positions that one output position averages.
struct Footprint {
  int64_t first;
  std::vector<float> weights;
};

// For the middle `span` of an axis. The triangle widens with the reduction, which is what antialiases.
std::vector<Footprint> footprints(int64_t length, int64_t span, int64_t size) {
  const double step = static_cast<double>(span) / static_cast<double>(size);
  const double radius = std::max(step, 1.0);
  std::vector<Footprint> all;
  for (int64_t i = 0; i < size; ++i) {
    const double centre = static_cast<double>(length - span) / 2 + (static_cast<double>(i) + 0.5) * step - 0.5;
    Footprint& footprint = all.emplace_back(std::max<int64_t>(std::llround(std::ceil(centre - radius)), 0));
    float total = 0;
    for (int64_t at = footprint.first; at < length && static_cast<double>(at) < centre + radius; ++at) {
      total += footprint.weights.emplace_back(1 - std::abs(static_cast<double>(at) - centre) / radius);
    }
    for (float& weight : footprint.weights) weight /= total;
  }
  return all;
}

}  // namespace

Image fit_to_square(const Image& image, int64_t size) {
  if (image.height == size && image.width == size) return image;
  const int64_t span = std::min(image.height, image.width);
  const std::vector<Footprint> across = footprints(image.width, span, size);
  Image result{size, size, image.channels};
  std::vector<float> row(image.width * image.channels);
  for (const Footprint& down : footprints(image.height, span, size)) {
    std::ranges::fill(row, 0);
    const uint8_t* source = &image.pixels[down.first * row.size()];
    for (const float weight : down.weights) {
      for (size_t i = 0; i < row.size(); ++i) row[i] += weight * static_cast<float>(source[i]);
      source += row.size();
    }
    for (const auto& [first, weights] : across) {
      for (int64_t c = 0; c < image.channels; ++c) {
        float value = 0;
        for (size_t k = 0; k < weights.size(); ++k) value += weights[k] * row[(first + k) * image.channels + c];
        result.pixels.push_back(static_cast<uint8_t>(std::lround(value)));
      }
    }
  }
  return result;
}

}  // namespace mezzo
