#pragma once

#include <memory>

#include "mezzo/framework/image/image.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {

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

 protected:
  void set_size(int64_t rows, int64_t columns);
  // Call it once, before the pixels are allocated. It waits while other threads use up the memory for decoding.
  void reserve(int64_t bytes);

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
