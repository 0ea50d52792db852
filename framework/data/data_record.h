#pragma once

#include <unordered_map>
#include <unordered_set>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// Which images a model was trained on and which were held out, by their fingerprints.
class DataRecord {
 public:
  // To a digest of the labels.
  using Images = std::unordered_multimap<uint64_t, uint64_t>;
  static uint64_t digest_of_labels(const ImageSet& images, int64_t image);

  DataRecord() = default;
  // Of a run on that data, from weights with the record `before`, if they have one.
  DataRecord(const Dataset& data, const DataRecord* before);

  // As phrases, such as "other labels on 3 images, such as …". The data has the run's classes.
  std::vector<std::string> changes_in(const Dataset& data) const;
  // Empty if there are none.
  std::string other_labels_in(const std::vector<const ImageSet*>& parts) const;

  size_t size() const { return trained.size() + held_out.size() + trained_earlier.size(); }
  bool was_trained_on(uint64_t image) const { return trained.contains(image) || trained_earlier.contains(image); }
  bool was_held_out(uint64_t image) const { return held_out.contains(image); }
  bool was_only_trained_on(uint64_t image) const { return was_trained_on(image) && !was_held_out(image); }

  Images trained;
  Images held_out;
  // In the runs that the weights came from, and not in this one.
  std::unordered_set<uint64_t> trained_earlier;
  bool knows_labels = true;  // an export keeps no digests
};

}  // namespace mezzo
