#include <algorithm>
#include <atomic>
#include <cstring>
#include <fstream>
#include <set>

#include "mezzo/framework/data/image.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/thread_pool.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestKeptSize = 128;
constexpr int64_t kUsualSize = 224;
constexpr uintmax_t kMaxFileBytes = uintmax_t{1} << 30;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

// Sorted, and without what macOS and other tools leave behind.
std::vector<fs::directory_entry> visible_entries(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!name.starts_with('.') && name != "__MACOSX") entries.push_back(entry);
  }
  std::ranges::sort(entries, {},
                    [](const fs::directory_entry& entry) -> const std::string& { return entry.path().native(); });
  return entries;
}

void find_images(const fs::path& folder, std::vector<fs::path>& found) {
  static const std::set<std::string> kExtensions = {".jpeg", ".jfif", ".jpg", ".png"};
  for (const fs::directory_entry& entry : visible_entries(folder)) {
    if (entry.is_directory()) {
      find_images(entry.path(), found);
    } else if (kExtensions.contains(lower_case(entry.path().extension()))) {
      found.push_back(entry.path());
    }
  }
}

struct Listing {
  std::vector<fs::path> files;
  std::vector<int32_t> labels;
};

// Labels follow `classes`, which grows only if `may_add`.
Listing list_classes(const fs::path& folder, std::vector<std::string>& classes, bool may_add) {
  Listing listing;
  for (const fs::directory_entry& entry : visible_entries(folder)) {
    if (entry.is_directory()) find_images(entry.path(), listing.files);
    if (listing.files.size() == listing.labels.size()) continue;
    const std::string name = entry.path().filename();
    if (may_add) classes.push_back(name);
    const auto found = std::ranges::find(classes, name);
    require(found != classes.end(), "{}: the training images have no class of this name", entry.path().string());
    listing.labels.resize(listing.files.size(), static_cast<int32_t>(found - classes.begin()));
  }
  require(!listing.files.empty(), "{}: found no IDX files, and no class folders with JPEG or PNG files",
          folder.string());
  return listing;
}

Image read_image(const fs::path& path) try {
  require(fs::file_size(path) <= kMaxFileBytes, "the file is over 1 GiB");
  std::vector<uint8_t> bytes(fs::file_size(path));
  std::ifstream file(path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes))) fail("{}", std::strerror(errno));
  return decode_image(bytes, 3);
} catch (const InvalidInput& error) {
  fail("{}: {}", path.string(), error.what());
}

// With `fit`, images are scaled to the set's size. Without, one of another size makes the result nothing.
std::optional<ImageSet> read_images(const Listing& listing, int64_t height, int64_t width, bool fit) {
  ImageSet images = allocate_images(std::ssize(listing.files), height, width, 3);
  images.labels = listing.labels;
  std::atomic<bool> mixed = false;
  parallel_for(images.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end && !mixed; ++i) {
      const Image image = fit ? fit_to_square(read_image(listing.files[i]), width) : read_image(listing.files[i]);
      if (image.height == height && image.width == width) {
        std::ranges::copy(image.pixels, images.pixels.begin() + i * images.image_bytes());
      } else {
        mixed = true;
      }
    }
  });
  return mixed ? std::nullopt : std::optional(std::move(images));
}

std::optional<fs::path> find_split(const fs::path& folder, std::initializer_list<std::string_view> names) {
  const std::vector<fs::directory_entry> entries = visible_entries(folder);
  for (const std::string_view name : names) {
    for (const fs::directory_entry& entry : entries) {
      if (entry.is_directory() && lower_case(entry.path().filename()) == name) return entry.path();
    }
  }
  return std::nullopt;
}

bool has_folders(const fs::path& folder) {
  return std::ranges::any_of(visible_entries(folder),
                             [](const fs::directory_entry& entry) { return entry.is_directory(); });
}

}  // namespace

Dataset read_image_folder(const fs::path& folder, int64_t image_size) {
  std::vector<std::string> classes;
  // A "train" that holds pictures and no folders is a class: the vehicle.
  std::optional<fs::path> train_folder = find_split(folder, {"train", "training"});
  if (train_folder && !has_folders(*train_folder)) train_folder.reset();
  const auto validation_folder =
      train_folder ? find_split(folder, {"val", "valid", "validation", "test", "testing"}) : std::nullopt;
  const Listing train = list_classes(train_folder.value_or(folder), classes, true);
  const Listing validation = validation_folder ? list_classes(*validation_folder, classes, false) : Listing();

  const auto read = [&](int64_t height, int64_t width, bool fit) -> std::optional<Dataset> {
    std::optional<ImageSet> first = read_images(train, height, width, fit);
    std::optional<ImageSet> second = first ? read_images(validation, height, width, fit) : std::nullopt;
    if (!first || !second) return std::nullopt;
    return Dataset{*std::move(first), *std::move(second), classes};
  };
  std::optional<Dataset> data;
  if (image_size == 0) {
    const Image first = read_image(train.files.front());
    if (std::max(first.height, first.width) <= kLargestKeptSize) data = read(first.height, first.width, false);
    image_size = kUsualSize;
  }
  return data ? *std::move(data) : read(image_size, image_size, true).value();
}

}  // namespace mezzo
