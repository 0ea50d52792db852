#pragma once

#include "mezzo/vision/trained_model.h"

namespace mezzo {

// Collects what TrainedModel::classify() gives, for files that other programs read.
class Predictions {
 public:
  // `top_k` classes for each image in the table.
  Predictions(std::vector<std::string> classes, int64_t top_k);

  void add(const Classification& result);

  // file, class and probability; then class_2, probability_2 and so on.
  void write_csv(const std::filesystem::path& file) const;
  // "features" is FP32 [images, width], and the metadata's "files" their names as a JSON list.
  void write_features(const std::filesystem::path& file) const;
  // The most that those names may take together.
  static constexpr size_t kMaxBytesOfNames = 24 << 20;

 private:
  std::vector<std::string> classes_;
  int64_t top_k_;
  std::string table_;
  std::vector<std::string> files_;
  std::vector<uint8_t> features_;
};

}  // namespace mezzo
