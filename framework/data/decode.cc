#include <png.h>
#include <turbojpeg.h>

#include <memory>

#include "mezzo/framework/data/image.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

Image allocate(int64_t height, int64_t width, int64_t channels, uint8_t fill = 0) {
  require(height >= 1 && width >= 1, "it holds no picture");
  require(height * width <= kMaxPixelsPerImage, "it is {}x{}, and the limit is {} pixels", width, height,
          kMaxPixelsPerImage);
  return {height, width, channels, std::vector<uint8_t>(height * width * channels, fill)};
}

Image decode_png(std::span<const uint8_t> file, int64_t channels) {
  png_image png{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, decltype(&png_image_free)> release(&png, png_image_free);
  const auto check = [&](int succeeded) {
    require(succeeded != 0, "a damaged PNG: {}", static_cast<const char*>(png.message));
  };
  check(png_image_begin_read_from_memory(&png, file.data(), file.size()));
  png.format = channels == 1 ? PNG_FORMAT_GRAY : PNG_FORMAT_RGB;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  Image image = allocate(png.height, png.width, channels, 255);  // transparent parts show white
  check(png_image_finish_read(&png, nullptr, image.pixels.data(), 0, nullptr));
  return image;
}

Image decode_jpeg(std::span<const uint8_t> file, int64_t channels) {
  const std::unique_ptr<void, decltype(&tj3Destroy)> decoder(tj3Init(TJINIT_DECOMPRESS), tj3Destroy);
  const auto check = [&](int status) { require(status == 0, "an unreadable JPEG: {}", tj3GetErrorStr(decoder.get())); };
  check(tj3DecompressHeader(decoder.get(), file.data(), file.size()));
  Image image = allocate(tj3Get(decoder.get(), TJPARAM_JPEGHEIGHT), tj3Get(decoder.get(), TJPARAM_JPEGWIDTH), channels);
  check(tj3Decompress8(decoder.get(), file.data(), file.size(), image.pixels.data(), 0,
                       channels == 1 ? TJPF_GRAY : TJPF_RGB));
  return image;
}

}  // namespace

Image decode_image(std::span<const uint8_t> file, int64_t channels) {
  require(!file.empty(), "the file is empty");
  if (png_sig_cmp(file.data(), 0, file.size()) == 0) return decode_png(file, channels);
  require(file.size() >= 2 && file[0] == 0xFF && file[1] == 0xD8, "it is neither a JPEG nor a PNG");
  return decode_jpeg(file, channels);
}

}  // namespace mezzo
