#include <SDL3/SDL_surface.h>

#include <cstring>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& bmp_library() {
  static const SharedLibrary library("libSDL3.so.0", "SDL 3, which reads BMP,");
  return library;
}

#define BMP_CALL(function) MEZZO_IMPORT(bmp_library(), function)

class Bmp final : public StoredPicture {
 public:
  // SDL has no call for the size alone, which must be known before it allocates.
  explicit Bmp(std::span<const uint8_t> file) : file_(file) {
    require(file.size() >= 26, "a damaged BMP: it is cut short");
    const bool has_oldest_header = field<int32_t>(14) == 12;
    has_oldest_header ? set_size(field<uint16_t>(20), field<uint16_t>(18))
                      : set_size(std::abs(field<int32_t>(22)), field<int32_t>(18));
  }

  Image read(Box&, double) override {
    reserve(height * width * 12);
    const auto checked = [](SDL_Surface* surface) {
      if (surface == nullptr) fail("a damaged BMP: {}", BMP_CALL(SDL_GetError)());
      return std::shared_ptr<SDL_Surface>(surface, BMP_CALL(SDL_DestroySurface));
    };
    const auto stored =
        checked(BMP_CALL(SDL_LoadBMP_IO)(BMP_CALL(SDL_IOFromConstMem)(file_.data(), file_.size()), true));
    const auto rgba = checked(BMP_CALL(SDL_ConvertSurface)(stored.get(), SDL_PIXELFORMAT_RGBA32));
    require(rgba->h == height && rgba->w == width && rgba->pitch == 4 * width, "a damaged BMP");
    const auto* pixels = static_cast<const uint8_t*>(rgba->pixels);
    return on_white({height, width, 4, {pixels, pixels + height * width * 4}});
  }

 private:
  template <class Number>
  int64_t field(size_t offset) const {
    Number value = 0;
    std::memcpy(&value, &file_[offset], sizeof value);
    return value;
  }

  std::span<const uint8_t> file_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_bmp(std::span<const uint8_t> file) { return std::make_unique<Bmp>(file); }

}  // namespace mezzo
