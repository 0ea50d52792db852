#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>

namespace mezzo {

// Tuning results on disk, a file for each key. It is only a cache: an entry that is damaged, or cannot be read or
// written, counts as missing.
class PlanCache {
 public:
  // In $MEZZO_CACHE_DIR, or else the user's cache folder.
  PlanCache();
  explicit PlanCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> find(const std::string& key) const;
  void store(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path file_of(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace mezzo
