#include "mezzo/framework/data/dataset.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <map>

#include "mezzo/framework/data/download.h"
#include "mezzo/framework/data/framing.h"
#include "mezzo/framework/data/readers.h"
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

ImageSet empty_set(const ImageFormat& format) {
  return {
      .height = format.height, .width = format.width, .channels = format.channels, .photographs = format.photographs};
}

void move_to_validation(Dataset& data, const std::vector<bool>& held_out) {
  ImageSet all = std::move(data.train);
  data.train = data.validation = empty_set(all.format());
  for (int64_t i = 0; i < all.size(); ++i) {
    ImageSet& to = held_out[i] ? data.validation : data.train;
    to.labels.push_back(all.labels[i]);
    if (all.streams()) {
      to.files.push_back(std::move(all.files[i]));
    } else {
      const auto first = all.pixels.begin() + i * all.image_bytes();
      to.pixels.insert(to.pixels.end(), first, first + all.image_bytes());
    }
  }
}

// A file goes by its name, so that adding or removing one does not reshuffle the split.
uint64_t identity_of(const ImageSet& images, size_t index) {
  if (!images.streams()) return index;
  const std::string_view name = std::string_view(images.files[index]).substr(images.files[index].rfind('/') + 1);
  return crc32_z(0, reinterpret_cast<const Bytef*>(name.data()), name.size());
}

// A tenth of each class, rounded up, but never its only image.
std::vector<bool> pick_held_out(const ImageSet& set, uint64_t seed) {
  std::map<int32_t, std::vector<std::pair<uint64_t, size_t>>> members;
  for (size_t i = 0; i < set.labels.size(); ++i)
    members[set.labels[i]].emplace_back(random_bits(seed, identity_of(set, i)), i);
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
}

void resize(Dataset& data, int64_t size) {
  if (size == 0) return;
  for (ImageSet* images : {&data.train, &data.validation}) {
    const ImageFormat format{size, size, images->channels, images->photographs};
    *images = reformat(std::move(*images), format);
  }
}

Dataset read(const fs::path& given, bool validation_only, const DatasetOptions& options) try {
  check(options);
  const RemoteSet* remote = fs::exists(given) ? nullptr : find_remote_set(given.native());
  const fs::path path = remote != nullptr ? fetch(*remote, options) : given;
  require(fs::exists(path), "{}: no such folder, and it is none of {}", path.string(), remote_set_names());
  require(fs::is_directory(path), "{}: not a folder; give the folder that holds the images or batches, unpacked",
          path.string());
  std::optional<Dataset> data = read_idx(path);
  if (!data) data = read_cifar(path);
  if (!data) data = list_image_folder(path, validation_only, options);
  if (validation_only && data->validation.size() == 0) data->validation = std::move(data->train);
  if (validation_only) data->train = {};
  if (data->train.streams() || data->validation.streams()) inspect_files(*data, options);
  require((validation_only ? data->validation : data->train).size() > 0, "{}: no image in it can be read",
          path.string());
  resize(*data, options.image_size);
  return *std::move(data);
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
  ImageSet result = empty_set(format);
  result.files = std::move(images.files);
  result.labels = std::move(images.labels);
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
      image = with_channels(resample(std::move(image), box, format.height, format.width), format.channels);
      std::ranges::copy(image.pixels, result.pixels.begin() + i * result.image_bytes());
    }
  });
  return result;
}

Dataset load_dataset(const fs::path& path, const DatasetOptions& options) {
  Dataset data = read(path, false, options);
  require(data.classes.size() >= 2,
          "{}: there is only one class, '{}'; give the folder that holds a folder for each class", path.string(),
          data.classes.front());
  if (data.validation.size() == 0) move_to_validation(data, pick_held_out(data.train, options.seed));
  require(data.validation.size() > 0, "{}: each class has one image, so none can be held out for validation",
          path.string());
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
  resize(data, options.image_size);
  return data;
}

}  // namespace mezzo
