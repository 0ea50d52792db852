#include <lcms2.h>

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "mezzo/framework/image/image.h"

namespace mezzo {
namespace {

using Profile = std::unique_ptr<void, decltype(&cmsCloseProfile)>;
using Transform = std::shared_ptr<void>;

bool changes_rgb(const Transform& transform) {
  constexpr uint8_t kProbes[] = {200, 60, 30, 40, 180, 90, 20, 70, 220, 128, 128, 128, 24, 24, 24};
  uint8_t result[std::size(kProbes)];
  cmsDoTransform(transform.get(), kProbes, result, std::size(kProbes) / 3);
  return !std::ranges::equal(kProbes, result, [](int before, int after) { return std::abs(before - after) <= 1; });
}

// Null where there is nothing to do: many cameras attach sRGB itself.
Transform make_transform(const std::string& icc_profile, int64_t channels) {
  const Profile from(cmsOpenProfileFromMem(icc_profile.data(), icc_profile.size()), cmsCloseProfile);
  const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
  if (!from) return nullptr;
  const cmsUInt32Number layout = channels == 1 ? TYPE_GRAY_8 : channels == 3 ? TYPE_RGB_8 : TYPE_CMYK_8_REV;
  // Without its cache of one pixel, threads can share it.
  cmsHTRANSFORM made =
      cmsCreateTransform(from.get(), layout, srgb.get(), TYPE_RGB_8, INTENT_PERCEPTUAL, cmsFLAGS_NOCACHE);
  if (made == nullptr) return nullptr;
  const Transform transform(made, cmsDeleteTransform);
  return channels != 3 || changes_rgb(transform) ? transform : nullptr;
}

// Making one takes longer than decoding a photograph, and a set has few profiles.
Transform transform_for(const std::string& icc_profile, int64_t channels) {
  constexpr size_t kMaxKept = 64;
  static std::mutex mutex;
  static std::map<std::pair<int64_t, std::string>, Transform> kept;
  const std::scoped_lock lock(mutex);
  if (kept.size() >= kMaxKept) kept.clear();
  const auto [entry, is_new] = kept.try_emplace({channels, icc_profile});
  if (is_new) entry->second = make_transform(icc_profile, channels);
  return entry->second;
}

}  // namespace

bool changes_colours(const std::string& icc_profile, int64_t channels) {
  return !icc_profile.empty() && transform_for(icc_profile, channels) != nullptr;
}

Image to_srgb(Image image, const std::string& icc_profile) {
  const Transform transform = icc_profile.empty() ? nullptr : transform_for(icc_profile, image.channels);
  if (!transform && image.channels != 4) return image;
  const int64_t count = image.height * image.width;
  Image rgb{image.height, image.width, 3, std::vector<uint8_t>(count * 3)};
  if (transform) {
    cmsDoTransform(transform.get(), image.pixels.data(), rgb.pixels.data(), count);
    return rgb;
  }
  for (int64_t i = 0; i < count * 3; ++i) {
    const uint8_t* inks = &image.pixels[i / 3 * 4];
    rgb.pixels[i] = (inks[i % 3] * inks[3] + 127) / 255;
  }
  return rgb;
}

Image lab_to_srgb(Image image) {
  static const Transform kTransform = [] {
    const Profile lab(cmsCreateLab4Profile(nullptr), cmsCloseProfile);
    const Profile srgb(cmsCreate_sRGBProfile(), cmsCloseProfile);
    // Optimised into a table, it would tint white and the greys.
    return Transform(cmsCreateTransform(lab.get(), TYPE_Lab_8, srgb.get(), TYPE_RGB_8, INTENT_RELATIVE_COLORIMETRIC,
                                        cmsFLAGS_NOCACHE | cmsFLAGS_NOOPTIMIZE),
                     cmsDeleteTransform);
  }();
  for (size_t at = 0; at < image.pixels.size(); at += image.channels)
    cmsDoTransform(kTransform.get(), &image.pixels[at], &image.pixels[at], 1);
  return image;
}

Image on_white(Image image, bool premultiplied) {
  const int64_t colours = --image.channels;
  uint8_t* to = image.pixels.data();
  for (size_t from = 0; from < image.pixels.size(); from += colours + 1) {
    const int alpha = image.pixels[from + colours];
    for (int64_t c = 0; c < colours; ++c)
      *to++ = std::min((image.pixels[from + c] * (premultiplied ? 255 : alpha) + 255 * (255 - alpha) + 127) / 255, 255);
  }
  image.pixels.resize(to - image.pixels.data());
  return image;
}

Image with_channels(Image image, int64_t channels) {
  if (image.channels == channels) return image;
  Image result{image.height, image.width, channels, std::vector<uint8_t>(image.height * image.width * channels)};
  const uint8_t* from = image.pixels.data();
  for (size_t i = 0; i < result.pixels.size(); ++i) result.pixels[i] = channels == 3 ? from[i / 3] : luma(from + 3 * i);
  return result;
}

}  // namespace mezzo
