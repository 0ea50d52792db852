#pragma once

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/io/json.h"
#include "mezzo/framework/net/hub.h"

namespace mezzo {

// The files of a model, in a folder or on the Hub. None is fetched before it is asked for.
class WeightFiles {
 public:
  // `source` is as for PretrainedWeights::load().
  WeightFiles(std::string source, const std::function<void(const std::string&)>& on_notice);

  // A JSON object beside the weights, without its null entries. Empty if there is no such file.
  nlohmann::json object(const std::string& name);
  // With all its shards.
  Checkpoint weights();
  // A safetensors file beside them.
  Checkpoint file(const std::string& name);

  const std::string& source() const { return source_; }
  bool is_on_hub() const { return hub_.has_value(); }

 private:
  std::optional<std::filesystem::path> find(const std::string& name, const HubModel::Check& check);
  std::filesystem::path required(const std::string& name);
  Checkpoint joined_shards(const nlohmann::json& index);

  std::string source_;
  std::optional<HubModel> hub_;
  std::optional<std::filesystem::path> folder_;  // nothing if its other files may be another model's
  std::filesystem::path single_;                 // the one file of weights, once that is known
};

}  // namespace mezzo
