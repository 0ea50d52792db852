// IDX, MNIST's format: two zero bytes, a type, the rank, big-endian sizes, and the elements.

#include <arpa/inet.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

class IdxFile {
 public:
  IdxFile(const fs::path& path, int rank) : name_(path.string()), file_(gzopen(path.c_str(), "rb"), gzclose) {
    constexpr uint8_t kUnsignedByte = 8;
    require(file_ != nullptr, "{}: {}", name_, std::strerror(errno));
    std::array<uint8_t, 4> magic{};
    read(magic.data(), magic.size());
    require(magic == std::array<uint8_t, 4>{0, 0, kUnsignedByte, static_cast<uint8_t>(rank)},
            "{}: not an IDX file of bytes with {} dimension{}", name_, rank, rank == 1 ? "" : "s");
    for (int axis = 0; axis < rank; ++axis) {
      uint32_t size = 0;
      read(&size, sizeof size);
      require(size != 0, "{}: it is empty", name_);
      sizes.push_back(ntohl(size));
    }
  }

  // Reading on to the end makes zlib compare its checksum.
  void read_rest(std::vector<uint8_t>& into) {
    read(into.data(), into.size());
    require(gzgetc(file_.get()) == -1, "{}: it is longer than its header says", name_);
    check();
  }

  std::vector<int64_t> sizes;

 private:
  void read(void* into, size_t bytes) {
    const size_t got = gzfread(into, 1, bytes, file_.get());
    check();
    require(got == bytes, "{}: it is cut short", name_);
  }

  void check() {
    int status = Z_OK;
    const char* message = gzerror(file_.get(), &status);
    require(status == Z_OK, "{}", message);  // zlib names the file
  }

  std::string name_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

// Unpacking tools turn the last hyphen of these names into a dot.
std::optional<fs::path> find_file(const fs::path& folder, std::string_view split, std::string_view kind, int rank) {
  for (const char separator : {'-', '.'}) {
    for (const std::string_view ending : {"", ".gz"}) {
      fs::path path = folder / fmt::format("{}-{}{}idx{}-ubyte{}", split, kind, separator, rank, ending);
      if (fs::is_regular_file(path)) return path;
    }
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
  ImageSet set;
  try {
    set = allocate_images(images.sizes[0], images.sizes[1], images.sizes[2], 1);
  } catch (const InvalidInput& error) {
    fail("{}: {}", image_path->string(), error.what());
  }
  images.read_rest(set.pixels);
  std::vector<uint8_t> bytes(set.size());
  labels.read_rest(bytes);
  std::ranges::copy(bytes, set.labels.begin());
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
  for (int32_t label = 0; label <= last_label; ++label) data.classes.push_back(std::to_string(label));
  return data;
}

}  // namespace mezzo
