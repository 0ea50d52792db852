#include <png.h>

#include <algorithm>

#include "mezzo/framework/image/stored_picture.h"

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
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // set_size() holds ours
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

// It is decoded at once, because its orientation may follow the pixels.
class Png final : public StoredPicture {
 public:
  explicit Png(std::span<const uint8_t> file) {
    Decoder decoder(file);
    png_read_info(decoder.png, decoder.info);
    set_size(png_get_image_height(decoder.png, decoder.info), png_get_image_width(decoder.png, decoder.info));
    is_deep_ = png_get_bit_depth(decoder.png, decoder.info) == 16;
    reserve(height * width * 4 * (is_deep_ ? 2 + kDeepBytes : 1));
    read_colour_space(decoder);
    read_pixels(decoder);
    if (!decoder.unread.empty()) png_read_end(decoder.png, decoder.info);
    png_bytep bytes = nullptr;
    png_uint_32 size = 0;
    if (png_get_eXIf_1(decoder.png, decoder.info, &size, &bytes) != 0)
      exif.assign(kExifHeader).append(bytes, bytes + size);
  }

  Image read(Box&, double) override {
    const bool has_alpha = image_.channels % 2 == 0;
    if (is_deep_) {
      DeepImage deep{image_.channels, has_alpha, {0, UINT16_MAX}, std::vector<float>(image_.pixels.size() / 2)};
      for (size_t i = 0; i < deep.values.size(); ++i)
        deep.values[i] = static_cast<float>(image_.pixels[2 * i] << 8 | image_.pixels[2 * i + 1]);
      image_ = to_levels(deep);
    }
    return has_alpha ? on_white(std::move(image_)) : std::move(image_);
  }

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
    const int passes = png_set_interlace_handling(decoder.png);
    png_read_update_info(decoder.png, decoder.info);
    image_ = {height, width, png_get_channels(decoder.png, decoder.info)};
    const int64_t row_bytes = width * image_.channels * (is_deep_ ? 2 : 1);
    image_.pixels.resize(height * row_bytes);
    for (int64_t row = 0; row < passes * height; ++row)
      png_read_row(decoder.png, &image_.pixels[row % height * row_bytes], nullptr);
  }

  Image image_;  // until read(), with two bytes to a deep sample
  bool is_deep_ = false;
};

}  // namespace

std::string encode_png(const Image& image) {
  constexpr png_uint_32 kByChannels[] = {PNG_FORMAT_GRAY, PNG_FORMAT_GA, PNG_FORMAT_RGB, PNG_FORMAT_RGBA};
  png_image header{.version = PNG_IMAGE_VERSION,
                   .width = static_cast<png_uint_32>(image.width),
                   .height = static_cast<png_uint_32>(image.height),
                   .format = kByChannels[image.channels - 1]};
  std::string file(PNG_IMAGE_PNG_SIZE_MAX(header), '\0');
  png_alloc_size_t size = file.size();
  require<MachineError>(png_image_write_to_memory(&header, file.data(), &size, 0, image.pixels.data(), 0, nullptr) != 0,
                        "libpng cannot write a picture");
  file.resize(size);
  return file;
}

std::unique_ptr<StoredPicture> open_png(std::span<const uint8_t> file) { return std::make_unique<Png>(file); }

}  // namespace mezzo
