// Brings samples of more than 8 bits to the 256 levels that the loader works with.

#include <algorithm>
#include <cmath>

#include "mezzo/framework/image/stored_picture.h"

namespace mezzo {
namespace {

// Rasters also mark missing data by the extremes of FP32.
bool is_data(float value) { return std::abs(value) < 1e30F; }

std::optional<ValueSpread> spread_of(const DeepImage& deep) {
  const int64_t colours = deep.channels - (deep.has_alpha ? 1 : 0);
  std::vector<float> seen;
  seen.reserve(deep.values.size());
  for (auto pixel = deep.values.begin(); pixel != deep.values.end(); pixel += deep.channels) {
    if (!deep.has_alpha || pixel[colours] > 0) std::copy_if(pixel, pixel + colours, std::back_inserter(seen), is_data);
  }
  if (seen.empty()) return std::nullopt;
  const auto ranked = [&](size_t place) {
    std::ranges::nth_element(seen, seen.begin() + static_cast<int64_t>(place));
    return seen[place];
  };
  const size_t last = seen.size() - 1;
  const size_t outliers = std::min((last + 999) / 1000, last / 2);
  const auto [least, most] = std::ranges::minmax(seen);
  return ValueSpread{{least, most}, {ranked(outliers), ranked(last - outliers)}};
}

}  // namespace

Image StoredPicture::to_levels(const DeepImage& deep) const {
  if (spread != nullptr) *spread = spread_of(deep);
  Image image{height, width, deep.channels, std::vector<uint8_t>(deep.values.size())};
  for (int64_t c = 0; c < deep.channels; ++c) {
    const bool is_alpha = deep.has_alpha && c + 1 == deep.channels;
    const auto [low, high] = is_alpha ? ValueRange{0, deep.of_type.high} : range.is_set() ? range : deep.of_type;
    const double scale = 255 / (high - low);
    for (size_t i = c; i < deep.values.size(); i += deep.channels) {
      const float value = deep.values[i];
      image.pixels[i] = is_data(value) ? static_cast<uint8_t>(std::clamp((value - low) * scale + 0.5, 0.0, 255.0)) : 0;
    }
  }
  return image;
}

}  // namespace mezzo
