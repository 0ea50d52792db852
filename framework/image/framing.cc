#include "mezzo/framework/image/framing.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {
namespace {

Box centred(const Box& whole, double width, double height) {
  return {(whole.width - width) / 2, (whole.height - height) / 2, width, height};
}

// The picture's width and height before its middle is taken.
std::pair<double, double> resized(const Box& whole, const ImageFormat& format) {
  const Resizing& resizing = format.resizing;
  const auto [rows, columns] = std::pair<double, double>(size_before_crop(format));
  if (resizing.fit == Fit::kStretch) return {columns, rows};
  if (resizing.fit == Fit::kCrop && columns == rows) {
    const double shorter = std::min(whole.width, whole.height);
    return {std::floor(whole.width * columns / shorter), std::floor(whole.height * rows / shorter)};
  }
  const auto [least, most] = std::minmax({whole.width / columns, whole.height / rows});
  const double reduction = resizing.fit == Fit::kPad ? most : least;
  return {std::max(std::nearbyint(whole.width / reduction), 1.0),
          std::max(std::nearbyint(whole.height / reduction), 1.0)};
}

}  // namespace

Box whole_box(int64_t height, int64_t width) { return {0, 0, static_cast<double>(width), static_cast<double>(height)}; }

std::pair<int64_t, int64_t> size_before_crop(const ImageFormat& format) {
  const auto enlarged = [&](int64_t size) {
    const double exact = static_cast<double>(size) / (format.photographs ? format.resizing.crop_share : 1);
    // Published weights go by timm, which rounds down.
    return std::max<int64_t>(std::llround(format.resizing == Resizing() ? exact : std::floor(exact + 1e-6)), 1);
  };
  return {enlarged(format.height), enlarged(format.width)};
}

Box centre_box(int64_t height, int64_t width, const ImageFormat& format) {
  const Box whole = whole_box(height, width);
  const Box wanted = whole_box(format.height, format.width);
  if (!format.photographs && format.resizing.fit == Fit::kCrop) {
    return centred(whole, std::min(whole.width, whole.height * wanted.width / wanted.height),
                   std::min(whole.height, whole.width * wanted.height / wanted.width));
  }
  const auto middle = [](double length, double scaled, double size) {
    const double margin = (scaled - size) / 2;
    return std::pair((margin < 0 ? std::ceil(margin) : std::nearbyint(margin)) * length / scaled,
                     size * length / scaled);
  };
  const auto [scaled_width, scaled_height] = resized(whole, format);
  const auto [left, columns] = middle(whole.width, scaled_width, wanted.width);
  const auto [top, rows] = middle(whole.height, scaled_height, wanted.height);
  return {left, top, columns, rows};
}

Box random_box(int64_t height, int64_t width, double min_area, uint64_t key, double aspect) {
  constexpr double kMaxRatio = 4.0 / 3;
  constexpr int kAttempts = 10;
  const Box whole = whole_box(height, width);
  uint64_t drawn = 0;
  const auto uniform = [&](double low, double high) {
    return low + (high - low) * static_cast<double>(random_bits(key, drawn++) >> 11) * 0x1p-53;
  };
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = whole.width * whole.height * uniform(min_area, 1);
    const double ratio = aspect * std::pow(kMaxRatio, uniform(-1, 1));
    const double columns = std::round(std::sqrt(area * ratio));
    const double rows = std::round(std::sqrt(area / ratio));
    if (std::min(columns, rows) < 1 || columns > whole.width || rows > whole.height) continue;
    return {std::floor(uniform(0, whole.width - columns + 1)), std::floor(uniform(0, whole.height - rows + 1)), columns,
            rows};
  }
  return centred(whole, std::min(whole.width, whole.height * aspect * kMaxRatio),
                 std::min(whole.height, whole.width / aspect * kMaxRatio));
}

Inset clip(Box& box, int64_t height, int64_t width, const ImageFormat& format) {
  const auto along = [](double& start, double& span, int64_t length, int64_t size) {
    const double step = span / static_cast<double>(size);
    const int64_t first = std::clamp<int64_t>(std::llround(-start / step), 0, size - 1);
    const int64_t end =
        std::clamp<int64_t>(std::llround((static_cast<double>(length) - start) / step), first + 1, size);
    if (end - first < size) std::tie(start, span) = std::pair(0.0, static_cast<double>(length));
    return std::pair(first, end - first);
  };
  const auto [top, rows] = along(box.top, box.height, height, format.height);
  const auto [left, columns] = along(box.left, box.width, width, format.width);
  return {top, left, rows, columns};
}

Image padded(Image image, const Inset& inset, const ImageFormat& format) {
  if (inset.fills(format)) return image;
  const std::array<uint8_t, 3>& fill = format.resizing.fill;
  const int64_t channels = image.channels;
  Image result{format.height, format.width, channels, std::vector<uint8_t>(format.height * format.width * channels)};
  for (size_t i = 0; i < result.pixels.size(); ++i) result.pixels[i] = channels == 3 ? fill[i % 3] : luma(fill.data());
  for (int64_t row = 0; row < inset.height; ++row) {
    std::copy_n(&image.pixels[row * inset.width * channels], inset.width * channels,
                &result.pixels[((inset.top + row) * format.width + inset.left) * channels]);
  }
  return result;
}

Image fitted(Image image, const ImageFormat& format) {
  Box box = centre_box(image.height, image.width, format);
  const Inset inset = clip(box, image.height, image.width, format);
  image = resample(std::move(image), box, inset.height, inset.width, format.resizing.interpolation);
  return padded(with_channels(std::move(image), format.channels), inset, format);
}

}  // namespace mezzo
