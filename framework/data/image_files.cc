// Looks into the files of a listing: which can be read, what size they are, and whether they stay in memory.

#include <algorithm>
#include <map>
#include <mutex>

#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/thread_pool.h"

namespace mezzo {
namespace {

constexpr int64_t kLargestKeptSize = 128;
constexpr int64_t kUsualSize = 224;
constexpr int64_t kMaxFilesCheckedAhead = 20'000;
constexpr int64_t kMaxBytesHeld = int64_t{1} << 29;

// It goes through all the compressed data, at a fraction of the cost of the pixels.
std::pair<int64_t, int64_t> size_of(const std::string& file) {
  std::pair<int64_t, int64_t> size;
  read_image(file, {1, 1, 3}, [&](int64_t height, int64_t width) {
    size = {height, width};
    return whole_box(height, width);
  });
  return size;
}

ImageFormat format_of(const ImageSet& images) {
  const int64_t samples = std::min<int64_t>(images.size(), 64);
  const auto [height, width] = size_of(images.files.front());
  bool keeps_size = std::max(height, width) <= kLargestKeptSize;
  for (int64_t i = 1; i < samples && keeps_size; ++i)
    keeps_size = size_of(images.files[i * images.size() / samples]) == std::pair(height, width);
  return keeps_size ? ImageFormat{height, width, 3} : ImageFormat{kUsualSize, kUsualSize, 3, true};
}

void read_into_memory(ImageSet& images) {
  const ImageFormat format = images.format();
  images.pixels.resize(images.size() * images.image_bytes());
  parallel_for(images.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Image image = read_image(images.files[i], format,
                                     [&](int64_t height, int64_t width) { return centre_box(height, width, format); });
      std::ranges::copy(image.pixels, images.pixels.begin() + i * images.image_bytes());
    }
  });
  images.files = std::vector<std::string>();
}

}  // namespace

std::vector<std::string> remove_unreadable(ImageSet& images) {
  std::mutex mutex;
  std::map<size_t, std::string> causes;
  parallel_for(std::ssize(images.files), 1, [&](int64_t i, int64_t) {
    try {
      size_of(images.files[i]);
    } catch (const InvalidInput& error) {
      const std::scoped_lock lock(mutex);
      causes[i] = error.what();
    }
  });
  if (causes.empty()) return {};

  std::vector<std::string> removed;
  removed.reserve(causes.size());
  for (const auto& [image, cause] : causes) removed.push_back(cause);
  images = subset(images, [&](int64_t image) { return !causes.contains(image); });
  return removed;
}

void inspect_files(Dataset& data, const DatasetOptions& options) {
  std::vector<std::string> unreadable;
  // Reading a large set once more at every start would cost more than meeting a bad file in the first epoch.
  if (options.skip_bad_files || data.train.size() + data.validation.size() <= kMaxFilesCheckedAhead) {
    for (ImageSet* images : {&data.train, &data.validation})
      std::ranges::move(remove_unreadable(*images), std::back_inserter(unreadable));
  }
  if (const size_t count = unreadable.size(); count > 0 && !options.skip_bad_files) {
    fail("{}. {} file{} cannot be read; --skip-bad-files leaves such files out", unreadable.front(), count,
         count == 1 ? "" : "s");
  }
  for (const std::string& cause : unreadable) options.notice("Skipping " + cause);
  data.skipped.insert(data.skipped.end(), unreadable.begin(), unreadable.end());

  const ImageSet& leading = data.train.size() > 0 ? data.train : data.validation;
  if (leading.size() == 0) return;
  const ImageFormat format = format_of(leading);
  for (ImageSet* images : {&data.train, &data.validation}) *images = reformat(std::move(*images), format);
}

void hold_small_files(Dataset& data) {
  const int64_t bytes = (data.train.size() + data.validation.size()) * data.train.image_bytes();
  if (!data.train.streams() || data.train.photographs || bytes > kMaxBytesHeld) return;
  read_into_memory(data.train);
  read_into_memory(data.validation);
}

}  // namespace mezzo
