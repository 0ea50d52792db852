#include "mezzo/framework/data/dataset.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <map>

#include "mezzo/framework/data/overlap.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/data/remote_sets.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/thread_pool.h"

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

void move_to_validation(Dataset& data, const std::vector<bool>& held_out) {
  data.validation = subset(data.train, [&](int64_t image) { return held_out[image]; });
  data.train = subset(data.train, [&](int64_t image) { return !held_out[image]; });
}

// A file goes by its name, so that adding or removing one does not reshuffle the split.
uint64_t identity_of(const ImageSet& images, size_t index) {
  if (!images.streams()) return index;
  const std::string_view name = std::string_view(images.files[index]).substr(images.files[index].rfind('/') + 1);
  return crc32_z(0, reinterpret_cast<const Bytef*>(name.data()), name.size());
}

// A tenth of each class, rounded up, but never its only image. Images with several labels count as one class.
std::vector<bool> pick_held_out(const ImageSet& set, uint64_t seed) {
  std::map<int32_t, std::vector<std::pair<uint64_t, size_t>>> members;
  for (size_t i = 0; i < set.labels.size(); ++i)
    members[set.is_multi_label() ? 0 : set.labels[i]].emplace_back(random_bits(seed, identity_of(set, i)), i);
  std::vector<bool> held_out(set.size());
  for (auto& [label, images] : members) {
    std::ranges::sort(images);
    for (int64_t i = 0; i < std::min(ceil_div(std::ssize(images), 10), std::ssize(images) - 1); ++i)
      held_out[images[i].second] = true;
  }
  return held_out;
}

void check(const DatasetOptions& options) {
  require(options.image_size >= 0 && options.image_size <= kMaxImageSize, "the image size must be at most {}, not {}",
          kMaxImageSize, options.image_size);
  require(options.resizing.crop_share > 0 && options.resizing.crop_share <= 1,
          "the crop's share must be above 0 and at most 1, not {}", options.resizing.crop_share);
}

// The last steps of reading any set.
void finish(Dataset& data, const DatasetOptions& options) {
  const bool by_content = data.train.size() + data.validation.size() <= kMaxFilesKnownByContent;
  for (ImageSet* images : {&data.train, &data.validation}) {
    images->fingerprints = fingerprints_of(*images, by_content);
    if (options.multi_label && !images->is_multi_label()) {
      images->label_sets.classes = std::ssize(data.classes);
      for (int32_t label = 0; label < std::ssize(data.classes); ++label) images->label_sets.sets.push_back({label});
    }
    ImageFormat format = images->format();
    if (options.image_size > 0) format.height = format.width = options.image_size;
    format.resizing = options.resizing;
    *images = reformat(std::move(*images), format);
  }
}

Dataset read_any(const fs::path& path, bool validation_only, const DatasetOptions& options) {
  require(fs::exists(path), "{}: no such folder or table, and it is none of {}", path.string(), remote_set_names());
  if (!fs::is_directory(path)) {
    require(is_named_as_table(path),
            "{}: not a folder or a CSV table; give the folder that holds the images or batches, unpacked",
            path.string());
    return read_label_table(path, options);
  }
  std::optional<Dataset> data = read_idx(path);
  if (!data) data = read_cifar(path);
  return data ? *std::move(data) : list_image_folder(path, validation_only, options);
}

Dataset read(const fs::path& given, bool validation_only, const DatasetOptions& options) try {
  check(options);
  const RemoteSet* remote = fs::exists(given) ? nullptr : find_remote_set(given.native());
  const fs::path path = remote != nullptr ? fetch(*remote, options) : given;
  Dataset data = read_any(path, validation_only, options);
  if (validation_only && data.validation.size() == 0) data.validation = std::move(data.train);
  if (validation_only) data.train = {};
  if (data.train.streams() || data.validation.streams()) inspect_files(data, options);
  require((validation_only ? data.validation : data.train).size() > 0, "{}: no image in it can be read", path.string());
  finish(data, options);
  return data;
} catch (const fs::filesystem_error& error) {
  fail("{}: {}", (error.path1().empty() ? given : error.path1()).string(), error.code().message());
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
                  std::move(images.fingerprints)};
  if (result.streams() || result.size() == 0) return result;

  require(images.channels % 2 == 1 && format.channels % 2 == 1 && std::max(images.channels, format.channels) <= 3,
          "only sets of 1 or 3 channels can change their format");
  require_room(result.size(), format, "resizing");
  result.pixels.resize(result.size() * result.image_bytes());
  const Box box = centre_box(images.height, images.width, format);
  parallel_for(result.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const auto first = images.pixels.begin() + i * images.image_bytes();
      Image image{images.height, images.width, images.channels, {first, first + images.image_bytes()}};
      image = with_channels(resample(std::move(image), box, format.height, format.width, format.resizing.interpolation),
                            format.channels);
      std::ranges::copy(image.pixels, result.pixels.begin() + i * result.image_bytes());
    }
  });
  return result;
}

ImageSet subset(const ImageSet& images, const std::function<bool(int64_t)>& keeps) {
  ImageSet kept{images.height,      images.width,    images.channels,  {}, {}, {},
                images.photographs, images.resizing, images.label_sets};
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

Dataset load_dataset(const fs::path& path, const DatasetOptions& options) {
  Dataset data = read(path, false, options);
  require(data.classes.size() >= 2, "{}: there is only one class, '{}'", path.string(), data.classes.front());
  if (data.validation.size() > 0) report_untrained_classes(data, options);
  if (data.validation.size() == 0) move_to_validation(data, pick_held_out(data.train, options.seed));
  require(data.validation.size() > 0, "{}: each class has one image, so none can be held out for validation",
          path.string());
  report_shared_images(data, options);
  hold_small_files(data);
  return data;
}

Dataset load_validation(const fs::path& path, const DatasetOptions& options) { return read(path, true, options); }

Dataset sample_dataset(const DatasetOptions& options) {
  constexpr int64_t kTrainingImages = 7000;
  check(options);
  Image column = decode_image({mezzo_sample_begin, mezzo_sample_end}, 1);
  Dataset data{.train = {column.width, column.width, 1, std::move(column.pixels)},
               .classes = {"T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag",
                           "Ankle boot"}};
  std::vector<bool> held_out;
  for (int32_t i = 0; i < column.height / column.width; ++i) {
    data.train.labels.push_back(i % 10);
    held_out.push_back(i >= kTrainingImages);
  }
  move_to_validation(data, held_out);
  finish(data, options);
  return data;
}

}  // namespace mezzo
