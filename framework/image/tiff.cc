#include <sys/mman.h>
#include <tiffio.h>
#include <unistd.h>

#include <array>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& tiff_library() {
  static const SharedLibrary library("libtiff.so.6", "libtiff");
  return library;
}

#define TIFF_CALL(function) MEZZO_IMPORT(tiff_library(), function)

class Tiff final : public StoredPicture {
 public:
  explicit Tiff(std::span<const uint8_t> file) {
    const int copy = memfd_create("tiff", MFD_CLOEXEC);
    const bool is_copied = pwrite(copy, file.data(), file.size(), 0) == std::ssize(file);
    TIFFOpenOptions* options = TIFF_CALL(TIFFOpenOptionsAlloc)();
    TIFF_CALL(TIFFOpenOptionsSetMaxSingleMemAlloc)(options, 4 * kMaxPixelsPerImage);
    TIFF_CALL(TIFFOpenOptionsSetErrorHandlerExtR)(options, note, cause_.data());
    TIFF_CALL(TIFFOpenOptionsSetWarningHandlerExtR)(options, note, nullptr);
    TIFF* opened = is_copied ? TIFF_CALL(TIFFFdOpenExt)(copy, "it", "r", options) : nullptr;
    TIFF_CALL(TIFFOpenOptionsFree)(options);
    if (opened == nullptr) close(copy);
    require<MachineError>(is_copied, "out of memory for a TIFF");
    check(opened != nullptr);
    tiff_.reset(opened, TIFF_CALL(TIFFClose));

    set_size(field<uint32_t>(TIFFTAG_IMAGELENGTH), field<uint32_t>(TIFFTAG_IMAGEWIDTH));
    orientation = std::clamp<int>(field<uint16_t>(TIFFTAG_ORIENTATION), ORIENTATION_TOPLEFT, ORIENTATION_LEFTBOT);
    uint32_t size = 0;
    const char* profile = nullptr;
    if (TIFF_CALL(TIFFGetField)(opened, TIFFTAG_ICCPROFILE, &size, &profile) != 0) icc_profile.assign(profile, size);
  }

  // Asked for the file's own orientation, libtiff leaves the rows as they are stored.
  Image read(Box&, double) override {
    reserve(height * width * 4 + std::max<int64_t>(TIFF_CALL(TIFFStripSize)(tiff_.get()), 0));
    Image image{height, width, 4, std::vector<uint8_t>(height * width * 4)};
    check(TIFF_CALL(TIFFReadRGBAImageOriented)(tiff_.get(), width, height,
                                               reinterpret_cast<uint32_t*>(image.pixels.data()), orientation, 1) != 0);
    return on_white(std::move(image), true);
  }

 private:
  static constexpr size_t kMaxCause = 200;

  static int note(TIFF*, void* cause, const char*, const char* format, va_list arguments) {
    if (cause != nullptr) std::vsnprintf(static_cast<char*>(cause), kMaxCause, format, arguments);
    return 1;
  }

  void check(bool holds) const { require(holds, "a TIFF that is damaged or of a rare kind: {}", cause_.data()); }

  template <class Number>
  Number field(uint32_t tag) const {
    Number value = 0;
    TIFF_CALL(TIFFGetField)(tiff_.get(), tag, &value);
    return value;
  }

  std::array<char, kMaxCause> cause_{};
  std::shared_ptr<TIFF> tiff_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_tiff(std::span<const uint8_t> file) { return std::make_unique<Tiff>(file); }

}  // namespace mezzo
