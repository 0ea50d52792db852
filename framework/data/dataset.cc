#include "mezzo/framework/data/dataset.h"
#include <unistd.h>

#include <algorithm>
#include <map>

#include "mezzo/framework/data/image.h"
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

constexpr int64_t kMaxImageSize = 4096;

void append(ImageSet& to, const ImageSet& from, int64_t index) {
  const auto first = from.pixels.begin() + index * from.image_bytes();
  to.pixels.insert(to.pixels.end(), first, first + from.image_bytes());
  to.labels.push_back(from.labels[index]);
}

void move_to_validation(Dataset& data, const std::vector<bool>& held_out) {
  const ImageSet all = std::move(data.train);
  data.train = data.validation = {all.height, all.width, all.channels};
  for (int64_t i = 0; i < all.size(); ++i) append(held_out[i] ? data.validation : data.train, all, i);
}

// A tenth of each class, rounded up, but never its only image.
std::vector<bool> pick_held_out(const std::vector<int32_t>& labels, uint64_t seed) {
  std::map<int32_t, std::vector<size_t>> members;
  for (size_t i = 0; i < labels.size(); ++i) members[labels[i]].push_back(i);
  std::vector<bool> held_out(labels.size());
  for (auto& [label, images] : members) {
    std::ranges::sort(images, {}, [&](size_t image) { return random_bits(seed, image); });
    for (int64_t i = 0; i < std::min(ceil_div(std::ssize(images), 10), std::ssize(images) - 1); ++i)
      held_out[images[i]] = true;
  }
  return held_out;
}

void resize_all(ImageSet& images, int64_t size) {
  if (size == 0 || images.size() == 0 || (images.height == size && images.width == size)) return;
  ImageSet resized = allocate_images(images.size(), size, size, images.channels);
  resized.labels = images.labels;
  parallel_for(images.size(), 1, [&](int64_t i, int64_t) {
    const auto first = images.pixels.begin() + i * images.image_bytes();
    const Image image{images.height, images.width, images.channels, {first, first + images.image_bytes()}};
    std::ranges::copy(fit_to_square(image, size).pixels, resized.pixels.begin() + i * resized.image_bytes());
  });
  images = std::move(resized);
}

void check(const DatasetOptions& options) {
  require(options.image_size >= 0 && options.image_size <= kMaxImageSize, "the image size must be at most {}, not {}",
          kMaxImageSize, options.image_size);
}

Dataset resized(Dataset data, int64_t size) {
  resize_all(data.train, size);
  resize_all(data.validation, size);
  return data;
}

}  // namespace

ImageSet allocate_images(int64_t count, int64_t height, int64_t width, int64_t channels) {
  const auto gibibytes = [](std::initializer_list<int64_t> factors) {
    double product = 0x1p-30;
    for (const int64_t factor : factors) product *= static_cast<double>(factor);
    return product;
  };
  const double needed = gibibytes({count, height, width, channels});
  const double limit = gibibytes({sysconf(_SC_PHYS_PAGES), sysconf(_SC_PAGESIZE)}) / 2;
  require(needed <= limit,
          "{} images of {}x{} take {:.1f} GiB, and the limit is half this machine's memory, {:.1f} GiB", count, width,
          height, needed, limit);
  return {height, width, channels, std::vector<uint8_t>(count * height * width * channels),
          std::vector<int32_t>(count)};
}

Dataset load_dataset(const std::filesystem::path& path, const DatasetOptions& options) try {
  check(options);
  require(std::filesystem::exists(path), "{}: no such folder", path.string());
  require(std::filesystem::is_directory(path), "{}: not a folder; give the folder that holds the images or IDX files",
          path.string());
  std::optional<Dataset> idx = read_idx(path);
  Dataset data = idx ? *std::move(idx) : read_image_folder(path, options.image_size);
  require(data.classes.size() >= 2,
          "{}: there is only one class, '{}'; give the folder that holds a folder for each class", path.string(),
          data.classes.front());
  if (data.validation.size() == 0) move_to_validation(data, pick_held_out(data.train.labels, options.seed));
  require(data.validation.size() > 0, "{}: each class has one image, so none can be held out for validation",
          path.string());
  return resized(std::move(data), options.image_size);
} catch (const std::filesystem::filesystem_error& error) {
  fail("{}: {}", (error.path1().empty() ? path : error.path1()).string(), error.code().message());
}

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
  return resized(std::move(data), options.image_size);
}

}  // namespace mezzo
