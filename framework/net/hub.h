#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace mezzo {

inline constexpr std::string_view kHubPrefix = "hf:";

// A model on the Hugging Face Hub. It goes by that library's variables, and reads its cache but never writes to it.
class HubModel {
 public:
  // "hf:OWNER/NAME", and perhaps "@REVISION". Throws InvalidInput for anything else.
  HubModel(const std::string& source, std::function<void(const std::string&)> on_notice);

  // From a cache, or else downloaded. Nothing if the model has no such file.
  std::optional<std::filesystem::path> file(const std::string& name) const;

 private:
  std::filesystem::path snapshot_in_their_cache() const;

  std::string repository_;
  std::string revision_ = "main";
  std::function<void(const std::string&)> on_notice_;
};

}  // namespace mezzo
