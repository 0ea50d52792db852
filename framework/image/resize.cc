#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <numeric>

#include "mezzo/framework/image/footprint.h"
#include "mezzo/framework/image/image.h"

namespace mezzo {
namespace {

// The source positions that each output position of an axis averages: `count` of them, from its `first` on.
struct Footprints {
  int64_t count;
  std::vector<int64_t> first;
  std::vector<float> weights;
};

Footprints footprints(int64_t length, double start, double span, int64_t size, Interpolation interpolation) {
  const AxisFilter filter(length, start, span, size, interpolation);
  Footprints all{filter.count};
  all.weights.resize(size * all.count);
  for (int64_t i = 0; i < size; ++i) {
    const AxisFilter::Footprint footprint = filter.at(i);
    all.first.push_back(footprint.first);
    const std::span weights(&all.weights[i * all.count], all.count);
    for (int k = 0; k < all.count; ++k) weights[k] = footprint.weight(k);
    // Not Eigen's sum(), whose order depends on the address: the last bit would differ from run to run.
    const float total = std::accumulate(weights.begin(), weights.end(), 0.0F);
    for (float& weight : weights) weight /= total;
  }
  return all;
}

void add_row(float* __restrict sums, const uint8_t* __restrict row, float weight, int64_t count) {
  for (int64_t i = 0; i < count; ++i) sums[i] += weight * static_cast<float>(row[i]);
}

void store_row(uint8_t* __restrict row, const float* __restrict values, int64_t count) {
  // NOLINTNEXTLINE(bugprone-incorrect-roundings): what is negative becomes 0, and lround() would not vectorise
  for (int64_t i = 0; i < count; ++i) row[i] = std::clamp(static_cast<int>(values[i] + 0.5F), 0, 255);
}

}  // namespace

Image resample(Image image, const Box& box, int64_t height, int64_t width, Interpolation interpolation) {
  const bool is_whole =
      box.width == static_cast<double>(image.width) && box.height == static_cast<double>(image.height);
  if (is_whole && image.height == height && image.width == width) return image;
  const int64_t channels = image.channels;
  const Footprints down = footprints(image.height, box.top, box.height, height, interpolation);
  const Footprints across = footprints(image.width, box.left, box.width, width, interpolation);
  const int64_t left = across.first.front();
  const int64_t used = (across.first.back() + across.count - left) * channels;

  // A pixel is taken as four floats, whatever its channels. The next one overwrites the surplus.
  using Pixel = Eigen::Array4f;
  std::vector<float> source(used + 3);
  std::vector<float> scaled(width * channels + 3);
  Image result{height, width, channels, std::vector<uint8_t>(height * width * channels)};
  for (int64_t y = 0; y < height; ++y) {
    std::ranges::fill(source, 0.0F);
    for (int64_t k = 0; k < down.count; ++k) {
      add_row(source.data(), &image.pixels[((down.first[y] + k) * image.width + left) * channels],
              down.weights[y * down.count + k], used);
    }
    for (int64_t x = 0; x < width; ++x) {
      const float* pixels = &source[(across.first[x] - left) * channels];
      const float* weights = &across.weights[x * across.count];
      Pixel sum = Pixel::Zero();
      for (int64_t k = 0; k < across.count; ++k) sum += weights[k] * Pixel::Map(pixels + k * channels);
      Pixel::Map(&scaled[x * channels]) = sum;
    }
    store_row(&result.pixels[y * width * channels], scaled.data(), width * channels);
  }
  return result;
}

}  // namespace mezzo
