#pragma once

#include <map>
#include <set>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

struct Entries {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

// Sorted names, without what macOS, Windows, Linux and file servers leave behind.
Entries visible_entries(const std::filesystem::path& folder);

bool is_named_as_image(const std::filesystem::path& path);
bool starts_as_image(const std::filesystem::path& path);

using FilesByClass = std::map<std::string, std::vector<std::string>>;

// Finds pictures, and takes each folder once, whatever links lead to it. No image is decoded here.
class FolderWalk {
 public:
  // With a folder for each. Classes with no picture are left out.
  FilesByClass classes_of(const std::filesystem::path& split);
  std::vector<std::string> all_in(const std::filesystem::path& folder);

  // Gives notice of what it has passed over. Returns the pictures of other formats, as a Dataset lists skipped files.
  std::vector<std::string> report(const DatasetOptions& options) const;

 private:
  void start_at(const std::filesystem::path& folder);
  bool is_image(const std::filesystem::path& path);
  bool claim(const std::filesystem::path& folder);
  void collect(const std::filesystem::path& folder, std::vector<std::string>& found);

  std::filesystem::path root_;
  std::set<std::filesystem::path> claimed_;
  std::vector<std::string> of_other_formats_;
  std::vector<std::string> unlabelled_;
  std::vector<std::string> links_;
};

}  // namespace mezzo
