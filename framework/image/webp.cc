#include <webp/demux.h>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& webp_library() {
  static const SharedLibrary library("libwebpdemux.so.2", "libwebp");
  return library;
}

#define WEBP_CALL(function) MEZZO_IMPORT(webp_library(), function)

class Webp final : public StoredPicture {
 public:
  explicit Webp(std::span<const uint8_t> file) : data_{file.data(), file.size()} {
    const std::shared_ptr<WebPDemuxer> parts(WEBP_CALL(WebPDemuxInternal)(&data_, 0, nullptr, WEBP_DEMUX_ABI_VERSION),
                                             WEBP_CALL(WebPDemuxDelete));
    require(parts != nullptr, "a damaged WebP");
    set_size(WEBP_CALL(WebPDemuxGetI)(parts.get(), WEBP_FF_CANVAS_HEIGHT),
             WEBP_CALL(WebPDemuxGetI)(parts.get(), WEBP_FF_CANVAS_WIDTH));
    const auto content_of = [&](const char* name) {
      WebPChunkIterator found{};
      WEBP_CALL(WebPDemuxGetChunk)(parts.get(), name, 1, &found);
      return std::string(found.chunk.bytes, found.chunk.bytes + found.chunk.size);
    };
    icc_profile = content_of("ICCP");
    exif = content_of("EXIF");
    if (!exif.empty() && !exif.starts_with(kExifHeader)) exif.insert(0, kExifHeader);
  }

  // The decoder of animations takes a still picture too. It holds two canvases.
  Image read(Box&, double) override {
    reserve(height * width * 12);
    const std::shared_ptr<WebPAnimDecoder> frames(
        WEBP_CALL(WebPAnimDecoderNewInternal)(&data_, nullptr, WEBP_DEMUX_ABI_VERSION),
        WEBP_CALL(WebPAnimDecoderDelete));
    uint8_t* rgba = nullptr;
    int time = 0;
    require(frames && WEBP_CALL(WebPAnimDecoderGetNext)(frames.get(), &rgba, &time) != 0, "a damaged WebP");
    return on_white({height, width, 4, {rgba, rgba + height * width * 4}});
  }

 private:
  WebPData data_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_webp(std::span<const uint8_t> file) { return std::make_unique<Webp>(file); }

}  // namespace mezzo
