#include "mezzo/framework/data/dataset.h"

#include <unistd.h>

#include <algorithm>
#include <ranges>

#include "mezzo/framework/data/overlap.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/data/remote_sets.h"
#include "mezzo/framework/data/split.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

// The picture is a column of images, whose labels run 0 to 9 again and again.
asm(R"(
  .pushsection .rodata
  mezzo_sample_begin: .incbin "framework/data/sample/fashion_mnist.png"
  mezzo_sample_end:
  .popsection)");
extern "C" [[gnu::visibility("hidden")]] const uint8_t mezzo_sample_begin[], mezzo_sample_end[];

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxImageSize = 4096;

Listing listing_of(Dataset data) {
  Listing listing{std::move(data.train), {}, std::move(data.classes)};
  ImageSet& images = listing.images;
  listing.entries.resize(images.size());
  images.pixels.insert(images.pixels.end(), data.validation.pixels.begin(), data.validation.pixels.end());
  images.labels.insert(images.labels.end(), data.validation.labels.begin(), data.validation.labels.end());
  listing.entries.resize(images.size(), {.is_held_out = true});
  return listing;
}

void check(const DatasetOptions& options) {
  for (const int64_t side : {options.image_size, options.image_width})
    require(side >= 0 && side <= kMaxImageSize, "the image size must be at most {}, not {}", kMaxImageSize, side);
  require(options.image_width == 0 || options.image_size > 0, "image_width needs an image_size, as the height");
  require(options.resizing.crop_share > 0 && options.resizing.crop_share <= kMaxCropShare,
          "the crop's share must be above 0 and at most {}, not {}", kMaxCropShare, options.resizing.crop_share);
}

// The last steps of reading any set.
void finish(Listing& listing, const DatasetOptions& options) {
  const Survey survey = listing.images.streams() ? inspect_files(listing, options) : Survey{listing.images.format()};
  ImageSet& images = listing.images;
  images.fingerprints = fingerprints_of(images, images.size() <= kMaxFilesKnownByContent);
  if (options.multi_label && !images.is_multi_label()) {
    images.label_sets.classes = std::ssize(listing.classes);
    for (int32_t label = 0; label < std::ssize(listing.classes); ++label) images.label_sets.sets.push_back({label});
  }
  images = reformat(std::move(images), format_for(survey, options));
}

Listing read_any(const fs::path& path, bool for_evaluation, const DatasetOptions& options) {
  require(fs::exists(path), "{}: no such folder or table, and it is none of {}", path.string(), remote_set_names());
  if (!fs::is_directory(path)) {
    require(is_named_as_table(path),
            "{}: not a folder or a CSV table; give the folder that holds the images or batches, unpacked",
            path.string());
    return read_label_table(path, options);
  }
  for (const std::string& name :
       {options.file_column, options.label_column, options.split_column, options.group_column})
    require(name.empty() || name == kNoColumn, "{}: it is a folder, and so has no column '{}'", path.string(), name);
  std::optional<Dataset> data = read_idx(path);
  if (!data) data = read_cifar(path);
  return data ? listing_of(*std::move(data)) : list_image_folder(path, for_evaluation, options);
}

Listing read(const fs::path& given, bool for_evaluation, const DatasetOptions& options) try {
  check(options);
  const RemoteSet* remote = fs::exists(given) ? nullptr : find_remote_set(given.native());
  const fs::path path = remote != nullptr ? fetch(*remote, options) : given;
  Listing listing = read_any(path, for_evaluation, options);
  const bool has_own_split = std::ranges::any_of(listing.entries, &Listing::Entry::is_held_out);
  require(has_own_split || options.part != DataPart::kTest, "{}: it has no test part with labels", path.string());
  if (for_evaluation && has_own_split) listing.keep([&](int64_t image) { return listing.entries[image].is_held_out; });
  finish(listing, options);
  require(listing.images.size() > 0, "{}: no image in it can be read", path.string());
  return listing;
} catch (const fs::filesystem_error& error) {
  fail("{}: {}", (error.path1().empty() ? given : error.path1()).string(), error.code().message());
}

void require_labels(const ImageSet& validation, const fs::path& path) {
  const auto has_labels = [&](int64_t image) { return !validation.classes_of(image).empty(); };
  require(std::ranges::any_of(std::views::iota(int64_t{0}, validation.size()), has_labels),
          "{}: none of its {} validation images has a label, so nothing can be measured", path.string(),
          validation.size());
}

}  // namespace

void require_room(int64_t count, const ImageFormat& format, std::string_view source) {
  const auto gibibytes = [](std::initializer_list<int64_t> factors) {
    double product = 0x1p-30;
    for (const int64_t factor : factors) product *= static_cast<double>(factor);
    return product;
  };
  const double needed = gibibytes({count, format.height, format.width, format.channels});
  const double limit = gibibytes({sysconf(_SC_PHYS_PAGES), sysconf(_SC_PAGESIZE)}) / 2;
  require(needed <= limit,
          "{}: {} images of {}x{} take {:.1f} GiB, and the limit is half this machine's memory, {:.1f} GiB", source,
          count, format.width, format.height, needed, limit);
}

ImageSet reformat(ImageSet images, const ImageFormat& format) {
  if (images.format() == format) return images;
  ImageSet result{format.height,
                  format.width,
                  format.channels,
                  {},
                  std::move(images.labels),
                  std::move(images.files),
                  format.photographs,
                  format.resizing,
                  std::move(images.label_sets),
                  std::move(images.fingerprints),
                  format.range};
  if (result.streams() || result.size() == 0) return result;

  require(images.channels % 2 == 1 && format.channels % 2 == 1 && std::max(images.channels, format.channels) <= 3,
          "only sets of 1 or 3 channels can change their format");
  require_room(result.size(), format, "resizing");
  result.pixels.resize(result.size() * result.image_bytes());
  parallel_for(result.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto first = images.pixels.begin() + i * images.image_bytes();
      Image image{images.height, images.width, images.channels, {first, first + images.image_bytes()}};
      std::ranges::copy(fitted(std::move(image), format).pixels, result.pixels.begin() + i * result.image_bytes());
    }
  });
  return result;
}

ImageSet subset(const ImageSet& images, const std::function<bool(int64_t)>& keeps) {
  ImageSet kept{images.height,      images.width,    images.channels,   {}, {},          {},
                images.photographs, images.resizing, images.label_sets, {}, images.range};
  for (int64_t i = 0; i < images.size(); ++i) {
    if (!keeps(i)) continue;
    kept.labels.push_back(images.labels[i]);
    if (!images.fingerprints.empty()) kept.fingerprints.push_back(images.fingerprints[i]);
    if (images.streams()) {
      kept.files.push_back(images.files[i]);
    } else {
      const auto first = images.pixels.begin() + i * images.image_bytes();
      kept.pixels.insert(kept.pixels.end(), first, first + images.image_bytes());
    }
  }
  return kept;
}

void Listing::keep(const std::function<bool(int64_t)>& keeps) {
  images = subset(images, keeps);
  std::vector<Entry> kept;
  for (int64_t image = 0; image < std::ssize(entries); ++image) {
    if (keeps(image)) kept.push_back(entries[image]);
  }
  entries = std::move(kept);
}

Dataset load_dataset(const fs::path& path, const DatasetOptions& options) {
  Listing listing = read(path, false, options);
  require(listing.classes.size() >= 2, "{}: there is only one class, '{}'", path.string(), listing.classes.front());
  Dataset data = split(std::move(listing), options);
  require(data.train.size() > 0, "{}: it has no image to train on", path.string());
  require(data.validation.size() > 0, "{}: each class has one image, so none can be held out for validation",
          path.string());
  require_labels(data.validation, path);
  report_untrained_classes(data, options);
  report_shared_images(data, options);
  hold_small_files(data);
  return data;
}

Dataset load_validation(const fs::path& path, const DatasetOptions& options) {
  Listing listing = read(path, true, options);
  require_labels(listing.images, path);
  return {{}, std::move(listing.images), std::move(listing.classes), std::move(listing.skipped)};
}

Dataset sample_dataset(const DatasetOptions& options) {
  constexpr int64_t kTrainingImages = 7000;
  check(options);
  Image column = decode_image({mezzo_sample_begin, mezzo_sample_end}, 1);
  Listing listing{.images = {column.width, column.width, 1, std::move(column.pixels)},
                  .classes = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker",
                              "Bag", "Ankle boot"}};
  for (int32_t i = 0; i < column.height / column.width; ++i) {
    listing.images.labels.push_back(i % 10);
    listing.entries.push_back({.is_held_out = i >= kTrainingImages});
  }
  finish(listing, options);
  return split(std::move(listing), options);
}

}  // namespace mezzo
