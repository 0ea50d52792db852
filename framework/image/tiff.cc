#include <sys/mman.h>
#include <tiffio.h>
#include <unistd.h>

#include <Eigen/Core>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <map>

#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/shared_library.h"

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

  Image read(Box&, double) override {
    const std::optional<Bands> bands = plain_bands();
    if (!bands) return read_through_rgba();
    reserve(height * width * std::ssize(bands->used) * (bands->bits > 8 ? kDeepBytes : 1) + block_bytes());
    const bool is_light = bands->model == PHOTOMETRIC_RGB || bands->model <= PHOTOMETRIC_MINISBLACK;
    if (!is_light) keep_range_of_type();
    Image image = bands->bits == 8 && bands->kind == SAMPLEFORMAT_UINT
                      ? Image{height, width, std::ssize(bands->used), read_samples<uint8_t, uint8_t>(*bands)}
                      : to_levels(read_deep(*bands));

    const bool inverts = bands->model == PHOTOMETRIC_MINISWHITE || bands->model == PHOTOMETRIC_SEPARATED;
    for (size_t at = 0; inverts && at < image.pixels.size(); at += image.channels) {
      for (int64_t c = 0; c < bands->colours; ++c) image.pixels[at + c] ^= 255;
    }
    if (bands->model == PHOTOMETRIC_CIELAB || bands->model == PHOTOMETRIC_ICCLAB) {
      image = lab_to_srgb(std::move(image));
      icc_profile.clear();
    }
    return bands->has_alpha() ? on_white(std::move(image), bands->is_premultiplied && !inverts) : std::move(image);
  }

 private:
  static constexpr size_t kMaxCause = 200;

  // The samples of a pixel that make the picture.
  struct Bands {
    bool has_alpha() const { return std::ssize(used) > colours; }

    uint16_t model;
    uint16_t bits;
    uint16_t kind;
    uint16_t count;  // in the file
    int64_t colours = 0;
    std::vector<int> used;  // the colours, and then any alpha
    bool is_premultiplied = false;
  };

  // Nothing for palettes, YCbCr and samples that are no whole bytes.
  std::optional<Bands> plain_bands() const {
    static const std::map<int, int> kColours = {{PHOTOMETRIC_MINISWHITE, 1}, {PHOTOMETRIC_MINISBLACK, 1},
                                                {PHOTOMETRIC_RGB, 3},        {PHOTOMETRIC_CIELAB, 3},
                                                {PHOTOMETRIC_ICCLAB, 3},     {PHOTOMETRIC_SEPARATED, 4}};
    Bands bands{field<uint16_t>(TIFFTAG_PHOTOMETRIC, PHOTOMETRIC_MINISBLACK), field<uint16_t>(TIFFTAG_BITSPERSAMPLE),
                field<uint16_t>(TIFFTAG_SAMPLEFORMAT, SAMPLEFORMAT_UINT), field<uint16_t>(TIFFTAG_SAMPLESPERPIXEL, 1)};
    if (!kColours.contains(bands.model) || bands.count < kColours.at(bands.model) || bands.bits < 8 ||
        !std::has_single_bit(bands.bits) || field<uint16_t>(TIFFTAG_COMPRESSION) == COMPRESSION_OJPEG)
      return std::nullopt;

    // Only a band that says so is alpha. Any other is a measurement, such as infrared.
    uint16_t extras = 0;
    const uint16_t* meanings = nullptr;
    TIFF_CALL(TIFFGetField)(tiff_.get(), TIFFTAG_EXTRASAMPLES, &extras, &meanings);
    const uint16_t* meaning = std::find_if(meanings, meanings + extras, [](uint16_t each) {
      return each == EXTRASAMPLE_ASSOCALPHA || each == EXTRASAMPLE_UNASSALPHA;
    });
    const int alpha = bands.count - static_cast<int>(meanings + extras - meaning);
    // Viewers of rasters show the first three of several bands as RGB.
    bands.colours = bands.model == PHOTOMETRIC_MINISBLACK && alpha >= 3 ? 3 : kColours.at(bands.model);
    for (int band = 0; band < bands.colours; ++band) bands.used.push_back(band);
    if (alpha >= bands.colours && alpha < bands.count) {
      bands.used.push_back(alpha);
      bands.is_premultiplied = *meaning == EXTRASAMPLE_ASSOCALPHA;
    }
    return bands;
  }

  bool is_tiled() const { return TIFF_CALL(TIFFIsTiled)(tiff_.get()) != 0; }

  // Of a strip or a tile.
  int64_t block_bytes() const {
    const int64_t bytes = is_tiled() ? TIFF_CALL(TIFFTileSize)(tiff_.get()) : TIFF_CALL(TIFFStripSize)(tiff_.get());
    require(bytes > 0 && bytes <= 4 * kMaxPixelsPerImage, "a TIFF whose strips or tiles are empty or over 1 GB");
    return bytes;
  }

  // As [height, width, used bands].
  template <class Stored, class Value>
  std::vector<Value> read_samples(const Bands& bands) const {
    const bool has_planes = field<uint16_t>(TIFFTAG_PLANARCONFIG) == PLANARCONFIG_SEPARATE;
    const int64_t rows = field<uint32_t>(is_tiled() ? TIFFTAG_TILELENGTH : TIFFTAG_ROWSPERSTRIP, height);
    const int64_t columns = is_tiled() ? field<uint32_t>(TIFFTAG_TILEWIDTH) : width;
    const int64_t stride = has_planes ? 1 : bands.count;
    const int64_t channels = std::ssize(bands.used);
    check(rows > 0 && columns > 0);
    const int64_t bytes = block_bytes();
    const auto block = std::make_unique_for_overwrite<Stored[]>(bytes / sizeof(Stored) + 1);
    std::vector<Value> values(height * width * channels);
    const auto read_block = [&](int64_t top, int64_t left, int plane) {
      TIFF* tiff = tiff_.get();
      return is_tiled() ? TIFF_CALL(TIFFReadTile)(tiff, block.get(), left, top, 0, plane)
                        : TIFF_CALL(TIFFReadEncodedStrip)(tiff, TIFF_CALL(TIFFComputeStrip)(tiff, top, plane),
                                                          block.get(), bytes);
    };
    for (int64_t top = 0; top < height; top += rows) {
      for (int64_t left = 0; left < width; left += columns) {
        const int64_t down = std::min(rows, height - top);
        for (int64_t c = 0; c < channels; ++c) {
          if (c == 0 || has_planes)
            check(read_block(top, left, has_planes ? bands.used[c] : 0) / stride / columns / down >= bands.bits / 8);
          // Flipping the sign bit of CIELAB's a and b adds half their range.
          const bool is_signed_chroma = bands.model == PHOTOMETRIC_CIELAB && (c == 1 || c == 2);
          for (int64_t y = 0; y < down; ++y) {
            const Stored* from = &block[y * columns * stride + (has_planes ? 0 : bands.used[c])];
            Value* to = &values[((top + y) * width + left) * channels + c];
            for (int64_t x = 0; x < std::min(columns, width - left); ++x) {
              Stored sample = from[x * stride];
              if constexpr (std::is_unsigned_v<Stored>)
                sample ^= is_signed_chroma ? Stored{1} << (8 * sizeof(Stored) - 1) : 0;
              to[x * channels] = static_cast<Value>(sample);
            }
          }
        }
      }
    }
    return values;
  }

  DeepImage read_deep(const Bands& bands) const {
    DeepImage deep{std::ssize(bands.used), bands.has_alpha(), {0, 1}};
    const auto take = [&]<class Stored>(int kind, Stored) {
      if (bands.kind != kind || bands.bits != 8 * sizeof(Stored)) return;
      deep.values = read_samples<Stored, float>(bands);
      if constexpr (std::is_integral_v<Stored>)
        deep.of_type = {static_cast<double>(std::numeric_limits<Stored>::min()),
                        static_cast<double>(std::numeric_limits<Stored>::max())};
    };
    const auto take_any = [&](int kind, auto... types) { (take(kind, types), ...); };
    take_any(SAMPLEFORMAT_UINT, uint16_t{}, uint32_t{}, uint64_t{});
    take_any(SAMPLEFORMAT_INT, int8_t{}, int16_t{}, int32_t{}, int64_t{});
    take_any(SAMPLEFORMAT_IEEEFP, Eigen::half{}, float{}, double{});
    require(!deep.values.empty(), "a TIFF whose samples are of format {} and {} bits", bands.kind, bands.bits);
    if (const std::optional<float> missing = no_data()) std::ranges::replace(deep.values, *missing, NAN);
    return deep;
  }

  // GDAL's tag for it. Versions of libtiff that do not know the tag hand it over with a count.
  std::optional<float> no_data() const {
    const TIFFField* known = TIFF_CALL(TIFFFindField)(tiff_.get(), TIFFTAG_GDAL_NODATA, TIFF_ASCII);
    if (known == nullptr) return std::nullopt;
    uint32_t count = 0;
    const char* text = nullptr;
    if (TIFF_CALL(TIFFFieldPassCount)(known) != 0) {
      TIFF_CALL(TIFFGetField)(tiff_.get(), TIFFTAG_GDAL_NODATA, &count, &text);
    } else if (TIFF_CALL(TIFFGetField)(tiff_.get(), TIFFTAG_GDAL_NODATA, &text) != 0) {
      count = std::strlen(text);
    }
    float value = 0;
    return std::from_chars(text, text + count, value).ec == std::errc() ? std::optional(value) : std::nullopt;
  }

  // Asked for the file's own orientation, libtiff leaves the rows as they are stored.
  Image read_through_rgba() {
    reserve(height * width * 4 + block_bytes());
    Image image{height, width, 4, std::vector<uint8_t>(height * width * 4)};
    check(TIFF_CALL(TIFFReadRGBAImageOriented)(tiff_.get(), width, height,
                                               reinterpret_cast<uint32_t*>(image.pixels.data()), orientation, 1) != 0);
    return on_white(std::move(image), true);
  }

  static int note(TIFF*, void* cause, const char*, const char* format, va_list arguments) {
    if (cause != nullptr) std::vsnprintf(static_cast<char*>(cause), kMaxCause, format, arguments);
    return 1;
  }

  void check(bool holds) const { require(holds, "a TIFF that is damaged or of a rare kind: {}", cause_.data()); }

  template <class Number>
  Number field(uint32_t tag, Number value = 0) const {
    TIFF_CALL(TIFFGetField)(tiff_.get(), tag, &value);
    return value;
  }

  std::array<char, kMaxCause> cause_{};
  std::shared_ptr<TIFF> tiff_;
};

}  // namespace

std::unique_ptr<StoredPicture> open_tiff(std::span<const uint8_t> file) { return std::make_unique<Tiff>(file); }

}  // namespace mezzo
