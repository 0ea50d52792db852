#include "mezzo/vision/predictions.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "mezzo/framework/data/csv.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/files.h"

namespace mezzo {

Predictions::Predictions(std::vector<std::string> classes, int64_t top_k)
    : classes_(std::move(classes)),
      top_k_(std::min(top_k, std::ssize(classes_))),
      table_(top_k_ > 0 ? "file,class,probability" : "file") {
  for (int64_t place = 2; place <= top_k_; ++place) table_ += fmt::format(",class_{0},probability_{0}", place);
}

void Predictions::add(const Classification& result) {
  table_ += '\n' + csv_text(files_.emplace_back(printable(result.file)));
  for (const int64_t index : result.top(top_k_))
    table_ += fmt::format(",{},{:.6g}", csv_text(classes_[index]), result.probabilities[index]);
  const auto* bytes = reinterpret_cast<const uint8_t*>(result.features.data());
  features_.insert(features_.end(), bytes, bytes + result.features.size() * sizeof(float));
}

void Predictions::write_csv(const std::filesystem::path& file) const { write_file(file, {table_, "\n"}); }

void Predictions::write_features(const std::filesystem::path& file) const {
  const Shape shape{std::ssize(files_),
                    files_.empty() ? 0 : static_cast<int64_t>(features_.size() / sizeof(float) / files_.size())};
  write_safetensors(file, {{"features", {"F32", shape, features_}}}, {{"files", nlohmann::json(files_).dump()}});
}

}  // namespace mezzo
