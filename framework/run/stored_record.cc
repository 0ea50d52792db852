#include "mezzo/framework/run/stored_record.h"

#include <absl/strings/escaping.h>

#include <algorithm>
#include <cstring>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// These two are [images, 2]: a fingerprint, and a digest of its labels.
constexpr const char* kTrainedTensor = "run/training_images";
constexpr const char* kHeldOutTensor = "run/validation_images";
constexpr const char* kEarlierTensor = "run/earlier_training_images";
// Fingerprints, in Base64.
constexpr const char* kTrainedKey = "mezzo.trained_on";
constexpr const char* kHeldOutKey = "mezzo.held_out";

using Words = std::vector<uint64_t>;

std::string_view bytes_of(const Words& words) {
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(uint64_t)};
}

template <class Bytes>
Words words_in(const Bytes& bytes) {
  Words words(bytes.size() / sizeof(uint64_t));
  std::copy_n(bytes.begin(), words.size() * sizeof(uint64_t), reinterpret_cast<uint8_t*>(words.data()));
  return words;
}

// Sorted, so that the same record gives the same file.
Words words_of(const DataRecord::Images& images, bool with_labels) {
  std::vector<std::pair<uint64_t, uint64_t>> sorted(images.begin(), images.end());
  std::ranges::sort(sorted);
  Words words;
  for (const auto& [fingerprint, labels] : sorted) {
    words.push_back(fingerprint);
    if (with_labels) words.push_back(labels);
  }
  return words;
}

Words earlier_words_of(const DataRecord& record) {
  Words words(record.trained_earlier.begin(), record.trained_earlier.end());
  std::ranges::sort(words);
  return words;
}

StoredTensor stored_words(const Words& words, int64_t width) {
  const std::string_view bytes = bytes_of(words);
  return {"I64", {std::ssize(words) / width, width}, {bytes.begin(), bytes.end()}};
}

}  // namespace

std::map<std::string, StoredTensor> tensors_of(const DataRecord& record) {
  std::map<std::string, StoredTensor> tensors = {{kTrainedTensor, stored_words(words_of(record.trained, true), 2)},
                                                 {kHeldOutTensor, stored_words(words_of(record.held_out, true), 2)}};
  if (!record.trained_earlier.empty()) tensors[kEarlierTensor] = stored_words(earlier_words_of(record), 1);
  return tensors;
}

std::map<std::string, std::string> metadata_of(const DataRecord& record) {
  if (record.size() > kMaxImagesInMetadata) return {};
  Words trained = words_of(record.trained, false);
  std::ranges::copy(earlier_words_of(record), std::back_inserter(trained));
  return {{kTrainedKey, absl::Base64Escape(bytes_of(trained))},
          {kHeldOutKey, absl::Base64Escape(bytes_of(words_of(record.held_out, false)))}};
}

std::shared_ptr<const DataRecord> record_in(const Checkpoint& checkpoint) {
  const auto& tensors = checkpoint.tensors;
  auto record = std::make_shared<DataRecord>();
  record->knows_labels = tensors.contains(kTrainedTensor);
  for (const auto& [tensor, key, images] :
       {std::tuple{kTrainedTensor, kTrainedKey, &record->trained}, {kHeldOutTensor, kHeldOutKey, &record->held_out}}) {
    if (tensors.contains(tensor)) {
      const Words words = words_in(tensors.at(tensor).bytes);
      for (size_t i = 0; i + 1 < words.size(); i += 2) images->emplace(words[i], words[i + 1]);
    } else if (checkpoint.metadata.contains(key)) {
      std::string bytes;
      require(absl::Base64Unescape(checkpoint.metadata.at(key), &bytes), "{}: its {} is damaged", checkpoint.source,
              key);
      for (const uint64_t fingerprint : words_in(bytes)) images->emplace(fingerprint, 0);
    }
  }
  if (tensors.contains(kEarlierTensor)) {
    for (const uint64_t fingerprint : words_in(tensors.at(kEarlierTensor).bytes))
      record->trained_earlier.insert(fingerprint);
  }
  return record->size() > 0 ? record : nullptr;
}

}  // namespace mezzo
