#include "mezzo/vision/data_record.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

// Each is [images, 2]: a fingerprint, and a digest of its labels.
constexpr const char* kTrainedTensor = "run/training_images";
constexpr const char* kHeldOutTensor = "run/validation_images";

uint64_t digest_of_labels(const ImageSet& images, int64_t image) {
  uint64_t digest = 0;
  for (const int32_t label : images.classes_of(image)) digest += random_bits(0, label);
  return digest;
}

StoredTensor stored_images(const ImageSet& images) {
  std::vector<uint64_t> words;
  for (int64_t i = 0; i < std::ssize(images.fingerprints); ++i)
    words.insert(words.end(), {images.fingerprints[i], digest_of_labels(images, i)});
  const auto* bytes = reinterpret_cast<const uint8_t*>(words.data());
  return {"I64", {std::ssize(words) / 2, 2}, {bytes, bytes + words.size() * sizeof(uint64_t)}};
}

std::string count_of_images(int64_t count, std::string_view kind = "") {
  return fmt::format("{} {}image{}", count, kind, count == 1 ? "" : "s");
}

std::string such_as(const ImageSet& images, int64_t image) {
  return images.streams() ? ", such as " + printable(images.files[image]) : "";
}

}  // namespace

std::map<std::string, StoredTensor> DataRecord::tensors_of(const Dataset& data) {
  return {{kTrainedTensor, stored_images(data.train)}, {kHeldOutTensor, stored_images(data.validation)}};
}

std::optional<DataRecord> DataRecord::stored_in(const Checkpoint& checkpoint) {
  DataRecord record;
  for (const auto& [name, images] :
       {std::pair{kTrainedTensor, &record.trained_}, {kHeldOutTensor, &record.held_out_}}) {
    if (!checkpoint.tensors.contains(name)) return std::nullopt;
    const std::vector<uint8_t>& bytes = checkpoint.tensors.at(name).bytes;
    std::array<uint64_t, 2> entry{};
    for (size_t at = 0; at + sizeof entry <= bytes.size(); at += sizeof entry) {
      std::memcpy(entry.data(), &bytes[at], sizeof entry);
      images->emplace(entry[0], entry[1]);
    }
  }
  return record;
}

std::string DataRecord::other_labels_in(const std::vector<const ImageSet*>& parts) const {
  int64_t count = 0;
  std::string example;
  for (const ImageSet* images : parts) {
    for (int64_t i = 0; i < images->size(); ++i) {
      const uint64_t fingerprint = images->fingerprints[i];
      const auto agrees = [digest = digest_of_labels(*images, i), fingerprint](const Images& known) {
        const auto [first, end] = known.equal_range(fingerprint);
        return std::any_of(first, end, [&](const auto& entry) { return entry.second == digest; });
      };
      const bool is_known = trained_.contains(fingerprint) || was_held_out(fingerprint);
      if (is_known && !agrees(trained_) && !agrees(held_out_) && count++ == 0) example = such_as(*images, i);
    }
  }
  return count == 0 ? "" : fmt::format("other labels on {}{}", count_of_images(count), example);
}

std::vector<std::string> DataRecord::changes_in(const Dataset& data) const {
  std::vector<std::string> changes;
  if (const std::string relabelled = other_labels_in({&data.train, &data.validation}); !relabelled.empty())
    changes.push_back(relabelled);
  for (const auto& [kind, images, known] :
       {std::tuple{"training ", &data.train, &trained_}, {"validation ", &data.validation, &held_out_}}) {
    const std::vector<uint64_t>& now = images->fingerprints;
    const auto is_new = [&](uint64_t fingerprint) { return !known->contains(fingerprint); };
    if (const auto first = std::ranges::find_if(now, is_new); first != now.end())
      changes.push_back(fmt::format("{} added or changed{}", count_of_images(std::ranges::count_if(now, is_new), kind),
                                    such_as(*images, first - now.begin())));
    const std::unordered_set<uint64_t> present(now.begin(), now.end());
    if (const int64_t gone =
            std::ranges::count_if(*known, [&](const auto& entry) { return !present.contains(entry.first); });
        gone > 0)
      changes.push_back(count_of_images(gone, kind) + " gone");
  }
  const auto was_trained_on = [&](uint64_t fingerprint) { return was_only_trained_on(fingerprint); };
  if (const int64_t count = std::ranges::count_if(data.validation.fingerprints, was_trained_on); count > 0)
    changes.push_back(count_of_images(count) + " moved from training to validation, which flatters the accuracy");
  return changes;
}

}  // namespace mezzo
