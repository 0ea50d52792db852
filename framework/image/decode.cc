#include <libexif/exif-data.h>

#include <algorithm>

#include "mezzo/framework/image/budget.h"
#include "mezzo/framework/image/cutout.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/image/stored_picture.h"
#include "mezzo/framework/runtime/util/files.h"

namespace mezzo {
namespace {

constexpr std::string_view kJpegStart = "\xFF\xD8\xFF";
constexpr std::string_view kJpegEnd = "\xFF\xD9";
constexpr int64_t kMaxFileBytes = int64_t{1} << 30;
// All threads' decoding shares 1 GiB. A file takes its part before its pixels do, so no two wait for each other.
constexpr int64_t kBytesForFiles = int64_t{1} << 28;
constexpr int64_t kBytesForPixels = 3 * kBytesForFiles;

Budget& budget_for_files() {
  static Budget& files = *new Budget(kBytesForFiles);
  return files;
}

std::string_view as_text(std::span<const uint8_t> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Null for a file of no format that is read.
decltype(&open_png) opener_of(std::span<const uint8_t> file) {
  using std::string_view_literals::operator""sv;
  struct Mark {
    size_t offset;
    std::string_view bytes;
    decltype(&open_png) open;
  };
  static constexpr Mark kMarks[] = {{0, kJpegStart, open_jpeg}, {0, "\x89PNG", open_png},   {8, "WEBP", open_webp},
                                    {0, "GIF8", open_gif},      {0, "II*\0"sv, open_tiff},  {0, "MM\0*"sv, open_tiff},
                                    {0, "II+\0"sv, open_tiff},  {0, "MM\0+"sv, open_tiff},  {4, "ftyphe", open_heif},
                                    {4, "ftypavi", open_heif},  {4, "ftypmif1", open_heif}, {4, "ftypmsf1", open_heif}};
  const std::string_view start = as_text(file).substr(0, 16);
  for (const auto& [offset, bytes, open] : kMarks) {
    if (start.size() > offset && start.substr(offset).starts_with(bytes)) return open;
  }
  // Its mark is two letters, but no text has a zero.
  return start.starts_with("BM") && start.size() == 16 && start.back() == 0 ? open_bmp : nullptr;
}

std::unique_ptr<StoredPicture> open_picture(std::span<const uint8_t> file) {
  require(!file.empty(), "the file is empty");
  const auto open = opener_of(file);
  require(open != nullptr, "it is no {} picture", kImageFormats);
  return open(file);
}

std::vector<uint8_t> content_of(const File& file, const std::string& path) {
  const int64_t size = file.size();
  require(size <= kMaxFileBytes, "{}: the file is over the limit of 1 GiB", path);
  std::vector<uint8_t> bytes(size);
  bytes.resize(file.read(bytes.data(), bytes.size()));
  return bytes;
}

Orientation orientation_of(const StoredPicture& picture) {
  constexpr Orientation kByTag[] = {{},
                                    {},
                                    {true, false, false},
                                    {true, true, false},
                                    {false, true, false},
                                    {false, false, true},
                                    {false, true, true},
                                    {true, true, true},
                                    {true, false, true}};
  const std::string& exif = picture.exif;
  if (exif.empty()) return kByTag[picture.orientation];
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(reinterpret_cast<const uint8_t*>(exif.data()), exif.size()), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->size < 2) return {};
  const ExifByteOrder order = exif_data_get_byte_order(data.get());
  const ExifLong tag = entry->size == 4 && entry->components == 1 ? exif_get_long(entry->data, order)
                                                                  : exif_get_short(entry->data, order);
  return tag < std::size(kByTag) ? kByTag[tag] : Orientation();
}

Image upright(Image stored, Orientation orientation) {
  const auto [reverses_columns, reverses_rows, transposes] = orientation;
  if (!reverses_columns && !reverses_rows && !transposes) return stored;
  Image result = stored;
  if (transposes) std::swap(result.height, result.width);
  for (int64_t row = 0; row < stored.height; ++row) {
    for (int64_t column = 0; column < stored.width; ++column) {
      std::copy_n(&stored.pixels[(row * stored.width + column) * stored.channels], stored.channels,
                  &result.pixels[orientation.place_of(row, column, stored.height, stored.width) * stored.channels]);
    }
  }
  return result;
}

// A format with no size gets the picture's.
std::pair<Cutout, Inset> cutout_of(const StoredPicture& picture, ImageFormat& format, const Framing& framing) {
  const Orientation orientation = orientation_of(picture);
  const int64_t height = picture.height;
  const int64_t width = picture.width;
  const auto turned = [&](int64_t rows, int64_t columns) {
    return orientation.transposes ? std::pair(columns, rows) : std::pair(rows, columns);
  };
  const auto [upright_height, upright_width] = turned(height, width);
  if (format.height == 0) std::tie(format.height, format.width) = turned(height, width);
  Box box = framing(upright_height, upright_width);
  const Inset inset = clip(box, upright_height, upright_width, format);
  if (orientation.transposes) box = {box.top, box.left, box.height, box.width};
  if (orientation.reverses_columns) box.left = static_cast<double>(width) - box.left - box.width;
  if (orientation.reverses_rows) box.top = static_cast<double>(height) - box.top - box.height;
  const auto [rows, columns] = turned(inset.height, inset.width);
  return {{height, width, box, rows, columns, orientation, format.resizing.interpolation}, inset};
}

// Turning and colours come last, when the image is small.
Image image_of(StoredPicture& picture, ImageFormat format, const Framing& framing) {
  auto [cutout, inset] = cutout_of(picture, format, framing);
  Box& box = cutout.box;
  const double reduction =
      std::min(box.width / static_cast<double>(cutout.width), box.height / static_cast<double>(cutout.height));
  picture.range = format.range;
  Image image = picture.read(box, cutout.interpolation == Interpolation::kNearest ? 1 : reduction);
  image =
      to_srgb(resample(std::move(image), box, cutout.height, cutout.width, cutout.interpolation), picture.icc_profile);
  return padded(upright(with_channels(std::move(image), format.channels), cutout.orientation), inset, format);
}

template <class Use>
auto with_picture_in(const std::string& path, Use use) {
  const File file = File::to_read(path);
  const std::shared_ptr<void> reserved = budget_for_files().take(file.size());
  const std::vector<uint8_t> bytes = content_of(file, path);
  try {
    return use(*open_picture(bytes));
  } catch (const InvalidInput& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace

void StoredPicture::set_size(int64_t rows, int64_t columns) {
  require(
      std::min(rows, columns) >= 1 && std::max(rows, columns) <= kMaxImageSide && rows * columns <= kMaxPixelsPerImage,
      "it is {}x{}, and the limit is {} pixels, with 1 to {} on a side", columns, rows, kMaxPixelsPerImage,
      kMaxImageSide);
  height = rows;
  width = columns;
}

void StoredPicture::reserve(int64_t bytes) {
  static Budget& pixels = *new Budget(kBytesForPixels);
  reserved_ = pixels.take(bytes);
}

bool is_decodable(std::span<const uint8_t> start) { return opener_of(start) != nullptr; }

Image decode_image(std::span<const uint8_t> file, int64_t channels) {
  return decode_image(file, {.channels = channels}, whole_box);
}

Image decode_image(std::span<const uint8_t> file, const ImageFormat& format, const Framing& framing) {
  return image_of(*open_picture(file), format, framing);
}

std::optional<Cutout> cutout_of_plain_jpeg(std::span<const uint8_t> file, ImageFormat format, const Framing& framing) {
  if (!as_text(file).starts_with(kJpegStart) || !as_text(file).ends_with(kJpegEnd)) return std::nullopt;
  try {
    const std::unique_ptr<StoredPicture> picture = open_jpeg(file);
    const auto [cutout, inset] = cutout_of(*picture, format, framing);
    if (picture->is_plain() && inset.fills(format)) return cutout;
  } catch (const InvalidInput&) {  // NOLINT(bugprone-empty-catch): decoding it gives the cause
  }
  return std::nullopt;
}

std::vector<uint8_t> read_image_file(const std::string& path) { return content_of(File::to_read(path), path); }

Image read_image(const std::string& path, const ImageFormat& format, const Framing& framing) {
  return with_picture_in(path, [&](StoredPicture& picture) { return image_of(picture, format, framing); });
}

PictureFacts inspect_image(const std::string& path) {
  return with_picture_in(path, [](StoredPicture& picture) {
    PictureFacts facts;
    picture.spread = &facts.spread;
    image_of(picture, {1, 1, 3}, [&](int64_t height, int64_t width) {
      facts.height = height;
      facts.width = width;
      return whole_box(height, width);
    });
    return facts;
  });
}

}  // namespace mezzo
