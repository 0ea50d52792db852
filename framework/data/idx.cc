// IDX, MNIST's format: two zero bytes, a type, the rank, big-endian sizes, and the elements.

#include <arpa/inet.h>

#include <algorithm>
#include <array>

#include "mezzo/framework/data/gzip_file.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

class IdxFile {
 public:
  IdxFile(const fs::path& path, int rank) : file_(path) {
    constexpr uint8_t kUnsignedByte = 8;
    std::array<uint8_t, 4> magic{};
    file_.read_exactly(magic.data(), magic.size());
    require(magic == std::array<uint8_t, 4>{0, 0, kUnsignedByte, static_cast<uint8_t>(rank)},
            "{}: not an IDX file of bytes with {} dimension{}", file_.name(), rank, rank == 1 ? "" : "s");
    for (int axis = 0; axis < rank; ++axis) {
      uint32_t size = 0;
      file_.read_exactly(&size, sizeof size);
      require(size != 0, "{}: it is empty", file_.name());
      sizes.push_back(ntohl(size));
    }
  }

  // The vector grows as the bytes come, so that a header which lies takes no memory.
  std::vector<uint8_t> read_rest(int64_t count) {
    constexpr int64_t kChunk = 1 << 24;
    std::vector<uint8_t> bytes;
    for (int64_t done = 0; done < count; done += kChunk) {
      bytes.resize(std::min(done + kChunk, count));
      file_.read_exactly(&bytes[done], bytes.size() - done);
    }
    require(file_.at_end(), "{}: it is longer than its header says", file_.name());
    return bytes;
  }

  std::vector<int64_t> sizes;

 private:
  GzipFile file_;
};

// Unpacking tools turn the last hyphen of these names into a dot.
std::optional<fs::path> find_file(const fs::path& folder, std::string_view split, std::string_view kind, int rank) {
  for (const char separator : {'-', '.'}) {
    if (auto path = find_plain_or_gzipped(folder / fmt::format("{}-{}{}idx{}-ubyte", split, kind, separator, rank)))
      return path;
  }
  return std::nullopt;
}

std::optional<ImageSet> read_split(const fs::path& folder, std::string_view split) {
  const std::optional<fs::path> image_path = find_file(folder, split, "images", 3);
  const std::optional<fs::path> label_path = find_file(folder, split, "labels", 1);
  if (!image_path && !label_path) return std::nullopt;
  if (!image_path || !label_path) {
    fail("{}: {}-{} is missing", folder.string(), split, image_path ? "labels-idx1-ubyte" : "images-idx3-ubyte");
  }
  IdxFile images(*image_path, 3);
  IdxFile labels(*label_path, 1);
  require(images.sizes[0] == labels.sizes[0], "{}: it has {} labels for {} images", label_path->string(),
          labels.sizes[0], images.sizes[0]);
  ImageSet set{images.sizes[1], images.sizes[2], 1};
  require_room(images.sizes[0], set.format(), image_path->string());
  set.pixels = images.read_rest(images.sizes[0] * set.image_bytes());
  const std::vector<uint8_t> bytes = labels.read_rest(labels.sizes[0]);
  set.labels.assign(bytes.begin(), bytes.end());
  return set;
}

}  // namespace

std::optional<Dataset> read_idx(const fs::path& folder) {
  std::optional<ImageSet> train = read_split(folder, "train");
  if (!train) return std::nullopt;
  Dataset data{*std::move(train), read_split(folder, "t10k").value_or(ImageSet())};
  int32_t last_label = std::ranges::max(data.train.labels);
  if (data.validation.size() > 0) {
    require(data.validation.height == data.train.height && data.validation.width == data.train.width,
            "{}: the training and test images differ in size", folder.string());
    last_label = std::max(last_label, std::ranges::max(data.validation.labels));
  }
  data.classes = numbered_classes(last_label + 1);
  return data;
}

}  // namespace mezzo
