#pragma once

#include <unordered_map>

#include "mezzo/framework/data/dataset.h"
#include "mezzo/framework/io/checkpoint.h"

namespace mezzo {

// Which images a run trained on and held out, by their content, and with which labels.
class DataRecord {
 public:
  // For a checkpoint.
  static std::map<std::string, StoredTensor> tensors_of(const Dataset& data);
  // Nothing if it has none.
  static std::optional<DataRecord> stored_in(const Checkpoint& checkpoint);

  // As phrases, such as "other labels on 3 images, such as …". The data has the run's classes.
  std::vector<std::string> changes_in(const Dataset& data) const;
  // Empty if there are none.
  std::string other_labels_in(const std::vector<const ImageSet*>& parts) const;

  int64_t count_trained_on() const { return std::ssize(trained_); }
  bool was_only_trained_on(uint64_t fingerprint) const {
    return trained_.contains(fingerprint) && !was_held_out(fingerprint);
  }
  bool was_held_out(uint64_t fingerprint) const { return held_out_.contains(fingerprint); }

 private:
  // To a digest of the labels.
  using Images = std::unordered_multimap<uint64_t, uint64_t>;

  Images trained_;
  Images held_out_;
};

}  // namespace mezzo
