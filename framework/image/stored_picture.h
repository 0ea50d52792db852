#pragma once

#include <memory>

#include "mezzo/framework/image/image.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

// Samples of more than 8 bits. Those that are not finite stand for no data.
struct DeepImage {
  int64_t channels = 0;
  bool has_alpha = false;  // in the last channel
  ValueRange of_type;
  std::vector<float> values;
};

// What decoding one such sample may take: itself, a copy that is sorted, and its level.
inline constexpr int64_t kDeepBytes = 2 * sizeof(float) + 1;

// A picture as its file holds it, before it is turned upright and its colours are converted.
class StoredPicture {
 public:
  virtual ~StoredPicture() = default;

  // Call it once. It returns an image that takes in the box, shrunk by less than `reduction`, and moves the box to
  // match.
  virtual Image read(Box& box, double reduction) = 0;
  // Whether a hardware JPEG decoder gives this picture's colours.
  virtual bool is_plain() { return false; }

  int64_t height = 0;
  int64_t width = 0;
  std::string exif;     // from its "Exif" header on
  int orientation = 0;  // as EXIF numbers it, for a format that holds it elsewhere
  std::string icc_profile;
  // Set these before read(). Both are for a picture of more than 8 bits, and the second hears of its values.
  ValueRange range;
  std::optional<ValueSpread>* spread = nullptr;

 protected:
  void set_size(int64_t rows, int64_t columns);
  // Call it once, before the pixels are allocated. It waits while other threads use up the memory for decoding.
  void reserve(int64_t bytes);
  // The whole picture in 8 bits.
  Image to_levels(const DeepImage& deep) const;
  // For samples whose scale is fixed, such as inks.
  void keep_range_of_type() {
    range = {};
    spread = nullptr;
  }

 private:
  std::shared_ptr<void> reserved_;
};

inline constexpr std::string_view kExifHeader("Exif\0\0", 6);

// The file must outlive the picture.
std::unique_ptr<StoredPicture> open_jpeg(std::span<const uint8_t> file);
std::unique_ptr<StoredPicture> open_png(std::span<const uint8_t> file);
// These open their libraries at first use.
std::unique_ptr<StoredPicture> open_webp(std::span<const uint8_t> file);
std::unique_ptr<StoredPicture> open_bmp(std::span<const uint8_t> file);
std::unique_ptr<StoredPicture> open_tiff(std::span<const uint8_t> file);
std::unique_ptr<StoredPicture> open_gif(std::span<const uint8_t> file);
std::unique_ptr<StoredPicture> open_heif(std::span<const uint8_t> file);

}  // namespace mezzo
