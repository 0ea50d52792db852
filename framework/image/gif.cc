#include <gif_lib.h>

#include <algorithm>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& gif_library() {
  static const SharedLibrary library("libgif.so.7", "giflib");
  return library;
}

#define GIF_CALL(function) MEZZO_IMPORT(gif_library(), function)

// Record by record, because the call for a whole file would hold all its frames.
class Gif final : public StoredPicture {
 public:
  explicit Gif(std::span<const uint8_t> file) : unread_(file) {
    int error = 0;
    GifFileType* opened = GIF_CALL(DGifOpen)(&unread_, take, &error);
    require(opened != nullptr, "a damaged GIF");
    gif_.reset(opened, [](GifFileType* gif) { GIF_CALL(DGifCloseFile)(gif, nullptr); });
    for (GifRecordType kind{}; kind != IMAGE_DESC_RECORD_TYPE;) {
      check(GIF_CALL(DGifGetRecordType)(opened, &kind));
      require(kind != TERMINATE_RECORD_TYPE, "a GIF with no picture");
      if (kind == EXTENSION_RECORD_TYPE) read_extension();
    }
    check(GIF_CALL(DGifGetImageDesc)(opened));
    const GifImageDesc& frame = opened->Image;
    set_size(std::max(opened->SHeight, frame.Top + frame.Height), std::max(opened->SWidth, frame.Left + frame.Width));
  }

  Image read(Box&, double) override {
    reserve(height * width * 3);
    const GifImageDesc& frame = gif_->Image;
    const ColorMapObject* palette = frame.ColorMap != nullptr ? frame.ColorMap : gif_->SColorMap;
    require(palette != nullptr && frame.Width > 0, "a damaged GIF");
    Image image{height, width, 3, std::vector<uint8_t>(height * width * 3, 255)};
    std::vector<GifPixelType> line(frame.Width);
    using Passes = std::vector<std::pair<int, int>>;
    for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
      for (int64_t row = first; row < frame.Height; row += step) {
        check(GIF_CALL(DGifGetLine)(gif_.get(), line.data(), frame.Width));
        uint8_t* pixel = &image.pixels[((frame.Top + row) * width + frame.Left) * 3];
        for (const int index : line) {
          if (index != control_.TransparentColor && index < palette->ColorCount)
            std::copy_n(&palette->Colors[index].Red, 3, pixel);
          pixel += 3;
        }
      }
    }
    return image;
  }

 private:
  static int take(GifFileType* gif, GifByteType* into, int bytes) {
    auto& rest = *static_cast<std::span<const uint8_t>*>(gif->UserData);
    const size_t count = std::min<size_t>(bytes, rest.size());
    std::ranges::copy(rest.first(count), into);
    rest = rest.subspan(count);
    return static_cast<int>(count);
  }

  static void check(int status) { require(status == GIF_OK, "a damaged GIF"); }

  void read_extension() {
    int code = 0;
    GifByteType* block = nullptr;
    check(GIF_CALL(DGifGetExtension)(gif_.get(), &code, &block));
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr)
      GIF_CALL(DGifExtensionToGCB)(block[0], block + 1, &control_);
    while (block != nullptr) check(GIF_CALL(DGifGetExtensionNext)(gif_.get(), &block));
  }

  std::span<const uint8_t> unread_;
  std::shared_ptr<GifFileType> gif_;
  GraphicsControlBlock control_{.TransparentColor = NO_TRANSPARENT_COLOR};
};

}  // namespace

std::unique_ptr<StoredPicture> open_gif(std::span<const uint8_t> file) { return std::make_unique<Gif>(file); }

}  // namespace mezzo
