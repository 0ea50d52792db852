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

  // Throws InvalidInput for a file of the wrong kind.
  using Check = std::function<void(const std::filesystem::path&)>;

  std::optional<std::filesystem::path> cached(const std::string& name, const Check& check = {}) const;
  // From a cache, or else downloaded. Nothing if the model has no such file, or the Hub cannot be asked.
  std::optional<std::filesystem::path> file(const std::string& name, const Check& check = {});
  // For a file that is needed and was not to be had. Throws, if that is because the Hub could not be asked.
  void require_online(const std::string& name) const;

 private:
  std::filesystem::path in_their_cache(const char* kind, const std::string& name) const;
  std::filesystem::path in_our_cache(const std::string& name) const;

  std::string repository_;
  std::string revision_ = "main";
  std::function<void(const std::string&)> on_notice_;
  std::exception_ptr unreachable_;
};

}  // namespace mezzo
