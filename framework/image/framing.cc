#include "mezzo/framework/image/framing.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {
namespace {

Box centred(const Box& whole, double width, double height) {
  return {(whole.width - width) / 2, (whole.height - height) / 2, width, height};
}

}  // namespace

Box whole_box(int64_t height, int64_t width) { return {0, 0, static_cast<double>(width), static_cast<double>(height)}; }

Box centre_box(int64_t height, int64_t width, const ImageFormat& format) {
  const Box whole = whole_box(height, width);
  const Box wanted = whole_box(format.height, format.width);
  if (!format.photographs) {
    return centred(whole, std::min(whole.width, whole.height * wanted.width / wanted.height),
                   std::min(whole.height, whole.width * wanted.height / wanted.width));
  }
  const double share = format.resizing.crop_share;
  if (format.resizing.stretches) return centred(whole, whole.width * share, whole.height * share);
  // Published weights go by timm, which rounds down.
  const double exact = std::max(wanted.width, wanted.height) / share;
  const double shorter = format.resizing == Resizing() ? std::round(exact) : std::floor(exact + 1e-6);
  const auto middle = [&](double length, double size) {
    const double resized = std::floor(length * shorter / std::min(whole.width, whole.height));
    return std::pair(std::nearbyint((resized - size) / 2) * length / resized, size * length / resized);
  };
  const auto [left, columns] = middle(whole.width, wanted.width);
  const auto [top, rows] = middle(whole.height, wanted.height);
  return {left, top, columns, rows};
}

Box random_box(int64_t height, int64_t width, double min_area, uint64_t key) {
  constexpr double kMaxRatio = 4.0 / 3;
  constexpr int kAttempts = 10;
  const Box whole = whole_box(height, width);
  uint64_t drawn = 0;
  const auto uniform = [&](double low, double high) {
    return low + (high - low) * static_cast<double>(random_bits(key, drawn++) >> 11) * 0x1p-53;
  };
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const double area = whole.width * whole.height * uniform(min_area, 1);
    const double ratio = std::pow(kMaxRatio, uniform(-1, 1));
    const double columns = std::round(std::sqrt(area * ratio));
    const double rows = std::round(std::sqrt(area / ratio));
    if (std::min(columns, rows) < 1 || columns > whole.width || rows > whole.height) continue;
    return {std::floor(uniform(0, whole.width - columns + 1)), std::floor(uniform(0, whole.height - rows + 1)), columns,
            rows};
  }
  return centred(whole, std::min(whole.width, whole.height * kMaxRatio),
                 std::min(whole.height, whole.width * kMaxRatio));
}

}  // namespace mezzo
