#include <png.h>

#include <algorithm>

#include "mezzo/framework/data/stored_picture.h"

namespace mezzo {
namespace {

struct Decoder {
  explicit Decoder(std::span<const uint8_t> file) : unread(file) {
    png_set_read_fn(png, &unread, [](png_structp from, png_bytep into, size_t bytes) {
      auto& rest = *static_cast<std::span<const uint8_t>*>(png_get_io_ptr(from));
      if (bytes > rest.size()) png_error(from, "it is cut short");
      std::ranges::copy(rest.first(bytes), into);
      rest = rest.subspan(bytes);
    });
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // ours is on the product
  }
  ~Decoder() { png_destroy_read_struct(&png, &info, nullptr); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  std::span<const uint8_t> unread;
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* message) { fail("a damaged PNG: {}", message); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
};

void put_on_white(Image& image) {
  const int64_t colours = --image.channels;
  uint8_t* to = image.pixels.data();
  for (size_t from = 0; from < image.pixels.size(); from += colours + 1) {
    const int alpha = image.pixels[from + colours];
    for (int64_t c = 0; c < colours; ++c) *to++ = (image.pixels[from + c] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
  image.pixels.resize(to - image.pixels.data());
}

// It is decoded at once, because its orientation may follow the pixels.
class Png final : public StoredPicture {
 public:
  explicit Png(std::span<const uint8_t> file) {
    Decoder decoder(file);
    png_read_info(decoder.png, decoder.info);
    set_size(png_get_image_height(decoder.png, decoder.info), png_get_image_width(decoder.png, decoder.info));
    read_colour_space(decoder);
    read_pixels(decoder);
    if (!decoder.unread.empty()) png_read_end(decoder.png, decoder.info);
    png_bytep bytes = nullptr;
    png_uint_32 size = 0;
    if (png_get_eXIf_1(decoder.png, decoder.info, &size, &bytes) != 0)
      exif.assign(kExifHeader).append(bytes, bytes + size);
  }

  Image read(Box&, double) override { return std::move(image_); }

 private:
  void read_colour_space(const Decoder& decoder) {
    char* name = nullptr;
    png_bytep bytes = nullptr;
    png_uint_32 size = 0;
    double gamma = 0;
    if (png_get_iCCP(decoder.png, decoder.info, &name, nullptr, &bytes, &size) != 0) {
      icc_profile.assign(bytes, bytes + size);
    } else if (png_get_valid(decoder.png, decoder.info, PNG_INFO_sRGB) == 0 &&
               png_get_gAMA(decoder.png, decoder.info, &gamma) != 0) {
      png_set_gamma(decoder.png, PNG_DEFAULT_sRGB, gamma);
    }
  }

  void read_pixels(const Decoder& decoder) {
    png_set_expand(decoder.png);
    png_set_scale_16(decoder.png);
    const int passes = png_set_interlace_handling(decoder.png);
    png_read_update_info(decoder.png, decoder.info);
    image_ = {height, width, png_get_channels(decoder.png, decoder.info)};
    image_.pixels.resize(height * width * image_.channels);
    for (int64_t row = 0; row < passes * height; ++row)
      png_read_row(decoder.png, &image_.pixels[row % height * width * image_.channels], nullptr);
    if (image_.channels % 2 == 0) put_on_white(image_);
  }

  Image image_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_png(std::span<const uint8_t> file) { return std::make_unique<Png>(file); }

}  // namespace mezzo
