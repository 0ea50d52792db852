#include <libheif/heif.h>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& heif_library() {
  static const SharedLibrary library("libheif.so.1", "libheif");
  return library;
}

#define HEIF_CALL(function) MEZZO_IMPORT(heif_library(), function)

// HEIC and AVIF. The library turns the picture upright itself.
class Heif final : public StoredPicture {
 public:
  explicit Heif(std::span<const uint8_t> file) {
    [[maybe_unused]] static const heif_error kStarted = HEIF_CALL(heif_init)(nullptr);
    context_.reset(HEIF_CALL(heif_context_alloc)(), HEIF_CALL(heif_context_free));
    HEIF_CALL(heif_context_set_max_decoding_threads)(context_.get(), 0);  // each file has a thread already
    check(HEIF_CALL(heif_context_read_from_memory_without_copy)(context_.get(), file.data(), file.size(), nullptr));
    heif_image_handle* primary = nullptr;
    check(HEIF_CALL(heif_context_get_primary_image_handle)(context_.get(), &primary));
    primary_.reset(primary, HEIF_CALL(heif_image_handle_release));
    set_size(HEIF_CALL(heif_image_handle_get_height)(primary), HEIF_CALL(heif_image_handle_get_width)(primary));
    icc_profile.resize(HEIF_CALL(heif_image_handle_get_raw_color_profile_size)(primary));
    if (!icc_profile.empty()) check(HEIF_CALL(heif_image_handle_get_raw_color_profile)(primary, icc_profile.data()));
  }

  Image read(Box&, double) override {
    reserve(height * width * 12);
    const std::shared_ptr<heif_decoding_options> options(HEIF_CALL(heif_decoding_options_alloc)(),
                                                         HEIF_CALL(heif_decoding_options_free));
    options->convert_hdr_to_8bit = 1;
    heif_image* rgba = nullptr;
    check(HEIF_CALL(heif_decode_image)(primary_.get(), &rgba, heif_colorspace_RGB, heif_chroma_interleaved_RGBA,
                                       options.get()));
    const std::shared_ptr<heif_image> release(rgba, HEIF_CALL(heif_image_release));
    require(HEIF_CALL(heif_image_get_height)(rgba, heif_channel_interleaved) == height &&
                HEIF_CALL(heif_image_get_width)(rgba, heif_channel_interleaved) == width,
            "a damaged HEIC or AVIF: it is not of the size that it states");
    int pitch = 0;
    const uint8_t* rows = HEIF_CALL(heif_image_get_plane_readonly)(rgba, heif_channel_interleaved, &pitch);
    Image image{height, width, 4, std::vector<uint8_t>(height * width * 4)};
    for (int64_t row = 0; row < height; ++row)
      std::copy_n(rows + row * pitch, width * 4, &image.pixels[row * width * 4]);
    return on_white(std::move(image), HEIF_CALL(heif_image_handle_is_premultiplied_alpha)(primary_.get()) != 0);
  }

 private:
  static void check(const heif_error& error) {
    if (error.code != heif_error_Ok) fail("a HEIC or AVIF that cannot be decoded: {}", error.message);
  }

  std::shared_ptr<heif_context> context_;
  std::shared_ptr<heif_image_handle> primary_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_heif(std::span<const uint8_t> file) { return std::make_unique<Heif>(file); }

}  // namespace mezzo
