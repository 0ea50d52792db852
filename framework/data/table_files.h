#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace mezzo {

// Finds the pictures that a table's cells name, with or without their extensions.
class TableFiles {
 public:
  // The table's own folder, and then those beside it.
  static std::vector<std::filesystem::path> bases_for(const std::filesystem::path& table);

  // None if there is none, and several for a name that has several extensions.
  std::vector<std::string> named(const std::filesystem::path& base, const std::string& cell);

 private:
  using Listing = std::unordered_multimap<std::string, std::string>;

  std::map<std::string, Listing> listings_;
};

}  // namespace mezzo
