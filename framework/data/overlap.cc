#include "mezzo/framework/data/overlap.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>
#include <span>
#include <unordered_map>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

// Checkpoints hold these, so the function is part of their format.
uint64_t fingerprint_of(std::span<const uint8_t> bytes, uint64_t size) {
  return random_bits(crc32_z(0, bytes.data(), bytes.size()) << 32 | adler32_z(1, bytes.data(), bytes.size()), size);
}

uint64_t fingerprint_of_content(const std::string& path) try {
  constexpr int64_t kPieces = 4;
  constexpr int64_t kPieceBytes = 1 << 14;
  const File file = File::to_read(path);
  const int64_t size = file.size();
  std::vector<uint8_t> bytes(std::min(size, kPieces * kPieceBytes));
  if (size == std::ssize(bytes)) file.read(bytes.data(), size);
  for (int64_t i = 0; i < kPieces && size > std::ssize(bytes); ++i) {
    lseek(file.descriptor(), (size - kPieceBytes) * i / (kPieces - 1), SEEK_SET);
    file.read(&bytes[i * kPieceBytes], kPieceBytes);
  }
  return fingerprint_of(bytes, size);
} catch (const InvalidInput&) {
  return 0;  // it is named when it is decoded
}

uint64_t fingerprint_of_name(const std::string& path) {
  const std::string name = std::filesystem::path(path).filename();
  std::error_code named_when_decoded;
  return fingerprint_of({reinterpret_cast<const uint8_t*>(name.data()), name.size()},
                        std::filesystem::file_size(path, named_when_decoded));
}

std::vector<bool> classes_in(const ImageSet& images, size_t classes) {
  std::vector<bool> found(classes);
  for (int64_t i = 0; i < images.size(); ++i) {
    for (const int32_t label : images.classes_of(i)) found[label] = true;
  }
  return found;
}

}  // namespace

std::vector<uint64_t> fingerprints_of(const ImageSet& images, bool by_content) {
  std::vector<uint64_t> all(images.size());
  const int64_t bytes = images.image_bytes();
  parallel_for(images.size(), 64, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      all[i] = !images.streams() ? fingerprint_of(std::span(images.pixels).subspan(i * bytes, bytes), bytes)
               : by_content      ? fingerprint_of_content(images.files[i])
                                 : fingerprint_of_name(images.files[i]);
    }
  });
  return all;
}

void report_untrained_classes(const Dataset& data, const DatasetOptions& options) {
  const std::vector<bool> trained = classes_in(data.train, data.classes.size());
  const std::vector<bool> validated = classes_in(data.validation, data.classes.size());
  std::vector<std::string> untrained;
  for (size_t i = 0; i < data.classes.size(); ++i) {
    if (validated[i] && !trained[i]) untrained.push_back(data.classes[i]);
  }
  if (untrained.empty()) return;
  const bool shares_none = std::ssize(untrained) == std::ranges::count(validated, true);
  options.notice(
      fmt::format("{}These classes have validation images but none to train on: {}",
                  shares_none ? "Warning: validation shares no class with training, so its accuracy will be 0. " : "",
                  first_few(untrained)));
}

void report_shared_images(const Dataset& data, const DatasetOptions& options) {
  std::unordered_map<uint64_t, int64_t> held_out;
  for (int64_t i = 0; i < data.validation.size(); ++i) held_out.emplace(data.validation.fingerprints[i], i);
  int64_t count = 0;
  std::string example;
  for (int64_t i = 0; i < data.train.size(); ++i) {
    const auto same = held_out.extract(data.train.fingerprints[i]);
    if (same && count++ == 0 && data.train.streams())
      example = fmt::format(", such as {} and {}", printable(data.validation.files[same.mapped()]),
                            printable(data.train.files[i]));
  }
  if (count > 0)
    options.notice(
        fmt::format("Warning: {} of the {} validation images {} in the training set too, which flatters the accuracy{}",
                    count, data.validation.size(), count == 1 ? "is" : "are", example));
}

}  // namespace mezzo
