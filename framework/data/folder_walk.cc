#include "mezzo/framework/data/folder_walk.h"

#include <algorithm>
#include <array>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/image/image.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

bool is_visible(const std::string& name) {
  static const std::set<std::string> kLitter = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information",
                                                "lost+found"};
  return !name.starts_with('.') && !kLitter.contains(name);
}

bool holds(const fs::path& outer, const fs::path& inner) {
  return (inner / "").native().starts_with((outer / "").native());
}

}  // namespace

Entries visible_entries(const fs::path& folder) {
  Entries entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    std::error_code broken_link;  // it is named when it is read
    if (is_visible(name))
      (entry.is_directory(broken_link) ? entries.folders : entries.files).push_back(std::move(name));
  }
  std::ranges::sort(entries.folders);
  std::ranges::sort(entries.files);
  return entries;
}

bool is_named_as_image(const fs::path& path) {
  static const std::set<std::string> kEpilogues = {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpe",
                                                   ".jpeg", ".jpg", ".png", ".tif",  ".tiff", ".webp"};
  return kEpilogues.contains(lower_case(path.extension()));
}

bool starts_as_image(const fs::path& path) try {
  std::array<uint8_t, 16> start{};
  return is_decodable(std::span(start).first(File::to_read(path).read(start.data(), start.size())));
} catch (const InvalidInput&) {
  return false;
}

// A file that is named as an image is one, even if it is broken. Any other is one if it starts as one, but for cameras'
// raw files, which start as TIFF does.
bool FolderWalk::is_image(const fs::path& path) {
  static const std::set<std::string> kOthers = {".arw", ".cr2", ".cr3", ".dcm", ".dng", ".exr", ".jp2", ".jxl", ".nef",
                                                ".orf", ".pgm", ".ppm", ".psd", ".raf", ".rw2", ".svg", ".tga"};
  if (!kOthers.contains(lower_case(path.extension()))) return is_named_as_image(path) || starts_as_image(path);
  of_other_formats_.push_back(printable(path));
  return false;
}

void FolderWalk::start_at(const fs::path& folder) {
  root_ = fs::canonical(folder);
  claimed_ = {root_};
}

// A link to a folder above would take in the other classes. One to a folder within gives way to that folder's own name.
bool FolderWalk::claim(const fs::path& folder) {
  const fs::path real = fs::canonical(folder);
  const bool has_own_name = holds(root_, real) && std::ranges::all_of(real.lexically_relative(root_), is_visible);
  const bool leads_up = holds(real, root_) || holds(real, fs::canonical(folder.parent_path()));
  if (!(fs::is_symlink(folder) && (has_own_name || leads_up)) && claimed_.insert(real).second) return true;
  links_.push_back(printable(folder));
  return false;
}

void FolderWalk::collect(const fs::path& folder, std::vector<std::string>& found) {
  const Entries entries = visible_entries(folder);
  for (const std::string& file : entries.files) {
    if (const fs::path path = folder / file; is_image(path)) found.push_back(path);
  }
  for (const std::string& inner : entries.folders) {
    if (claim(folder / inner)) collect(folder / inner, found);
  }
}

FilesByClass FolderWalk::classes_of(const fs::path& split) {
  start_at(split);
  const Entries entries = visible_entries(split);
  for (const std::string& name : entries.files) {
    if (is_image(split / name)) unlabelled_.push_back(printable(split / name));
  }
  // All classes are claimed before any is entered, and those that are links to links last.
  std::vector<std::string> names = entries.folders;
  std::ranges::stable_partition(names, [&](const std::string& name) {
    return !fs::is_symlink(split / name) || !fs::is_symlink(split / fs::read_symlink(split / name));
  });
  std::erase_if(names, [&](const std::string& name) { return !claim(split / name); });
  FilesByClass classes;
  for (const std::string& name : names) collect(split / name, classes[class_name(name)]);
  std::erase_if(classes, [](const auto& entry) { return entry.second.empty(); });
  return classes;
}

std::vector<std::string> FolderWalk::all_in(const fs::path& folder) {
  start_at(folder);
  std::vector<std::string> found;
  collect(folder, found);
  return found;
}

std::vector<std::string> FolderWalk::report(const DatasetOptions& options) const {
  const std::string other_format = fmt::format("no {}", kImageFormats);
  for (const auto& [names, what] : {std::pair{&of_other_formats_, "pictures that are " + other_format},
                                    {&unlabelled_, "pictures that are in no class folder"},
                                    {&links_, "links to folders that are read already or lie above"}}) {
    if (!names->empty())
      options.notice(fmt::format("Passing over {}: {}, such as {}", what, names->size(), names->front()));
  }
  std::vector<std::string> skipped = of_other_formats_;
  for (std::string& name : skipped) name += ": it is " + other_format;
  return skipped;
}

std::vector<std::string> images_in(const fs::path& folder, const DatasetOptions& options) try {
  FolderWalk walk;
  std::vector<std::string> found = walk.all_in(folder);
  walk.report(options);
  return found;
} catch (const fs::filesystem_error& error) {
  fail("{}: {}", error.path1().string(), error.code().message());
}

}  // namespace mezzo
