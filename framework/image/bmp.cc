#include <SDL3/SDL_surface.h>

#include <cstring>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/shared_library.h"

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
    const bool has_oldest_header = field<int32_t>(14) == 12;
    has_oldest_header ? set_size(field<uint16_t>(20), field<uint16_t>(18))
                      : set_size(std::abs(field<int32_t>(22)), field<int32_t>(18));
  }

  Image read(Box&, double) override {
    reserve(height * width * 12);
    if (const int64_t compression = field<int32_t>(14) >= 40 ? field<int32_t>(30) : 0;
        compression == 1 || compression == 2)
      return read_runs(compression == 1 ? 8 : 4);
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
  // SDL counts runs in bytes, and so misplaces the pixels after a 4-bit run of odd length. Skipped pixels are clear.
  Image read_runs(int bits) const {
    Image image{height, width, 3, std::vector<uint8_t>(height * width * 3, 255)};
    const int64_t palette = 14 + field<uint32_t>(14);
    const bool is_bottom_up = field<int32_t>(22) > 0;
    int64_t at = field<uint32_t>(10);
    int64_t row = 0;
    int64_t column = 0;
    const auto next = [&] { return field<uint8_t>(at++); };
    // The `place`th pixel of a run, from the byte that holds it.
    const auto put = [&](int64_t byte, int64_t place) {
      const int64_t colour = palette + 4 * (bits == 8 ? byte : place % 2 == 0 ? byte >> 4 : byte & 15);
      for (int c = 0; c < 3 && column < width; ++c)
        image.pixels[((is_bottom_up ? height - 1 - row : row) * width + column) * 3 + c] =
            field<uint8_t>(colour + 2 - c);
      ++column;
    };
    enum : uint8_t { kEndOfRow, kEndOfPicture, kMove };
    while (row < height) {
      const int64_t count = next();
      const int64_t code = next();
      if (count > 0) {
        for (int64_t i = 0; i < count; ++i) put(code, i);
      } else if (code == kEndOfPicture) {
        break;
      } else if (code <= kMove) {
        column = code == kMove ? column + next() : 0;
        row += code == kMove ? next() : 1;
      } else {
        for (int64_t i = 0; i < code; ++i) put(field<uint8_t>(at + i * bits / 8), i);
        at += (code * bits + 15) / 16 * 2;
      }
    }
    return image;
  }

  template <class Number>
  int64_t field(size_t offset) const {
    require(offset + sizeof(Number) <= file_.size(), "a damaged BMP: it is cut short");
    Number value = 0;
    std::memcpy(&value, &file_[offset], sizeof value);
    return value;
  }

  std::span<const uint8_t> file_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_bmp(std::span<const uint8_t> file) { return std::make_unique<Bmp>(file); }

}  // namespace mezzo
