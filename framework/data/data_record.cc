#include "mezzo/framework/data/data_record.h"

#include <algorithm>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

std::string count_of_images(int64_t count, std::string_view kind = "") {
  return fmt::format("{} {}image{}", count, kind, count == 1 ? "" : "s");
}

std::string such_as(const ImageSet& images, int64_t image) {
  return images.streams() ? ", such as " + printable(images.files[image]) : "";
}

}  // namespace

uint64_t DataRecord::digest_of_labels(const ImageSet& images, int64_t image) {
  uint64_t digest = 0;
  for (const int32_t label : images.classes_of(image)) digest += random_bits(0, label);
  return digest;
}

DataRecord::DataRecord(const Dataset& data, const DataRecord* before) {
  for (const auto& [images, into] : {std::pair{&data.train, &trained}, {&data.validation, &held_out}}) {
    for (int64_t i = 0; i < std::ssize(images->fingerprints); ++i)
      into->emplace(images->fingerprints[i], digest_of_labels(*images, i));
  }
  if (before == nullptr) return;
  trained_earlier = before->trained_earlier;
  for (const auto& [image, labels] : before->trained) trained_earlier.insert(image);
  std::erase_if(trained_earlier, [&](uint64_t image) { return trained.contains(image); });
}

std::string DataRecord::other_labels_in(const std::vector<const ImageSet*>& parts) const {
  if (!knows_labels) return "";
  int64_t count = 0;
  std::string example;
  for (const ImageSet* images : parts) {
    for (int64_t i = 0; i < images->size(); ++i) {
      const uint64_t fingerprint = images->fingerprints[i];
      const auto agrees = [digest = digest_of_labels(*images, i), fingerprint](const Images& known) {
        const auto [first, end] = known.equal_range(fingerprint);
        return std::any_of(first, end, [&](const auto& entry) { return entry.second == digest; });
      };
      const bool is_known = trained.contains(fingerprint) || was_held_out(fingerprint);
      if (is_known && !agrees(trained) && !agrees(held_out) && count++ == 0) example = such_as(*images, i);
    }
  }
  return count == 0 ? "" : fmt::format("other labels on {}{}", count_of_images(count), example);
}

std::vector<std::string> DataRecord::changes_in(const Dataset& data) const {
  std::vector<std::string> changes;
  if (const std::string relabelled = other_labels_in({&data.train, &data.validation}); !relabelled.empty())
    changes.push_back(relabelled);
  for (const auto& [kind, images, known] :
       {std::tuple{"training ", &data.train, &trained}, {"validation ", &data.validation, &held_out}}) {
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
  return changes;
}

}  // namespace mezzo
