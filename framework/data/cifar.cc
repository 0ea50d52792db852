// CIFAR's binary batches: for each image a label (for CIFAR-100, a coarse and a fine one), then three planes of 32x32.

#include <algorithm>
#include <array>
#include <sstream>

#include "mezzo/framework/data/gzip_file.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kSide = 32;
constexpr int64_t kPlane = kSide * kSide;

struct Edition {
  const char* folder;  // as the archive unpacks
  std::vector<const char*> training_files;
  const char* test_file;
  const char* names_file;
  size_t classes;
  int label_bytes;
};

void append_batch(const fs::path& path, const Edition& edition, ImageSet& images) {
  GzipFile file(path);
  std::array<uint8_t, 2 + 3 * kPlane> record{};
  do {
    file.read_exactly(record.data(), edition.label_bytes + 3 * kPlane);
    const uint8_t label = record[edition.label_bytes - 1];
    require(label < edition.classes, "{}: an image has label {}, and there are {} classes", file.name(), label,
            edition.classes);
    if (images.size() % 4096 == 0) require_room(images.size(), images.format(), file.name());
    images.labels.push_back(label);
    images.pixels.resize(images.size() * 3 * kPlane);
    uint8_t* pixels = &images.pixels[(images.size() - 1) * 3 * kPlane];
    for (int64_t i = 0; i < 3 * kPlane; ++i) pixels[i % kPlane * 3 + i / kPlane] = record[edition.label_bytes + i];
  } while (!file.at_end());
}

std::vector<std::string> read_classes(const fs::path& folder, const Edition& edition) {
  const std::optional<fs::path> path = find_plain_or_gzipped(folder / edition.names_file);
  if (!path) return numbered_classes(edition.classes);
  constexpr size_t kMaxBytes = 1 << 16;
  std::string text;
  for (GzipFile file(*path); !file.at_end() && text.size() < kMaxBytes;)
    file.read_exactly(&text.append(1, 0).back(), 1);
  std::istringstream words(text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text);
  std::vector<std::string> classes;
  for (std::string word; words >> word;) classes.push_back(class_name(word));
  require(classes.size() == edition.classes, "{}: it has {} names for {} classes", path->string(), classes.size(),
          edition.classes);
  return classes;
}

std::optional<Dataset> read_edition(const fs::path& folder, const Edition& edition) {
  const auto find = [&](const char* name) { return find_plain_or_gzipped(folder / name); };
  if (std::ranges::none_of(edition.training_files, [&](const char* name) { return find(name).has_value(); }))
    return std::nullopt;
  Dataset data{{kSide, kSide, 3}, {kSide, kSide, 3}, read_classes(folder, edition)};
  for (const char* name : edition.training_files) {
    const std::optional<fs::path> path = find(name);
    require(path.has_value(), "{}: {} is missing", folder.string(), name);
    append_batch(*path, edition, data.train);
  }
  if (const std::optional<fs::path> path = find(edition.test_file)) append_batch(*path, edition, data.validation);
  return data;
}

}  // namespace

std::optional<Dataset> read_cifar(const fs::path& folder) {
  const Edition editions[] = {
      {"cifar-10-batches-bin",
       {"data_batch_1.bin", "data_batch_2.bin", "data_batch_3.bin", "data_batch_4.bin", "data_batch_5.bin"},
       "test_batch.bin",
       "batches.meta.txt",
       10,
       1},
      {"cifar-100-binary", {"train.bin"}, "test.bin", "fine_label_names.txt", 100, 2}};
  for (const Edition& edition : editions) {
    for (const fs::path& place : {folder, folder / edition.folder}) {
      if (std::optional<Dataset> data = read_edition(place, edition)) return data;
    }
  }
  for (const char* pickled : {"data_batch_1", "cifar-10-batches-py", "cifar-100-python"}) {
    require(!fs::exists(folder / pickled),
            "{}: this is CIFAR's Python edition; use the binary one, or the name cifar10 or cifar100", folder.string());
  }
  return std::nullopt;
}

}  // namespace mezzo
