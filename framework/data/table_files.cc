#include "mezzo/framework/data/table_files.h"

#include "mezzo/framework/data/folder_walk.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/text.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

// Most folders that are tried are not the right one.
Entries entries_if_any(const fs::path& folder) try {
  return visible_entries(folder.empty() ? "." : folder);
} catch (const fs::filesystem_error&) {
  return {};
}

}  // namespace

std::vector<fs::path> TableFiles::bases_for(const fs::path& table) {
  const fs::path own = table.parent_path();
  std::vector<fs::path> bases = {own};
  for (const std::string& name : entries_if_any(own).folders) {
    std::error_code unreadable;
    bases.push_back(own / name);
    if (fs::is_directory(own / name / name, unreadable)) bases.push_back(own / name / name);
  }
  return bases;
}

std::vector<std::string> TableFiles::named(const fs::path& base, const std::string& cell) {
  const fs::path path = base / replaced(cell, "\\", "/");
  const auto [listing, is_new] = listings_.try_emplace(path.parent_path());
  for (const fs::path name : is_new ? entries_if_any(path.parent_path()).files : std::vector<std::string>()) {
    if (is_named_as_image(name) || !name.has_extension()) listing->second.emplace(class_name(name), name);
    if (is_named_as_image(name)) listing->second.emplace(class_name(name.stem()), name);
  }
  std::vector<std::string> found;
  for (auto [entry, end] = listing->second.equal_range(class_name(path.filename())); entry != end; ++entry)
    found.push_back(path.parent_path() / entry->second);
  // pandas writes the id 7 as 7.0 where another is missing.
  return found.empty() && cell.ends_with(".0") ? named(base, cell.substr(0, cell.size() - 2)) : found;
}

}  // namespace mezzo
