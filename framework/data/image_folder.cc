// Finds the images of a folder, and their classes. No image is decoded here.

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "mezzo/framework/data/image.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

struct Entries {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

// Sorted names, without what macOS, Windows, Linux and file servers leave behind.
Entries visible_entries(const fs::path& folder) {
  static const std::set<std::string> kLitter = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information",
                                                "lost+found"};
  Entries entries;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    std::error_code broken_link;  // it is named when it is read
    if (!name.starts_with('.') && !kLitter.contains(name))
      (entry.is_directory(broken_link) ? entries.folders : entries.files).push_back(std::move(name));
  }
  std::ranges::sort(entries.folders);
  std::ranges::sort(entries.files);
  return entries;
}

bool starts_as_image(const fs::path& path) try {
  std::array<uint8_t, 8> start{};
  File::to_read(path).read(start.data(), start.size());
  return is_decodable(start);
} catch (const InvalidInput&) {
  return false;
}

using FilesByClass = std::map<std::string, std::vector<std::string>>;

class Walk {
 public:
  FilesByClass classes_of(const fs::path& split) {
    FilesByClass classes;
    const Entries entries = visible_entries(split);
    for (const std::string& name : entries.files) {
      if (is_image(split / name)) unlabelled.note(split / name);
    }
    for (const std::string& name : entries.folders) collect(split, name, classes[class_name(name)]);
    std::erase_if(classes, [](const auto& entry) { return entry.second.empty(); });
    require(!classes.empty(), "{}: found no IDX files, no CIFAR batches, and no class folders with JPEG or PNG files",
            split.string());
    return classes;
  }

  struct Tally {
    void note(const fs::path& path) {
      if (count++ == 0) first = printable(path);
    }
    int64_t count = 0;
    std::string first;
  };
  Tally of_other_formats;
  Tally unlabelled;

 private:
  // A file that is named as an image is one, even if it is broken. Any other is one if it starts as one.
  bool is_image(const fs::path& path) {
    static const std::set<std::string> kOurs = {".jfif", ".jpe", ".jpeg", ".jpg", ".png"};
    static const std::set<std::string> kOthers = {".avif", ".bmp", ".dng", ".gif",  ".heic",
                                                  ".heif", ".jxl", ".tif", ".tiff", ".webp"};
    const std::string extension = lower_case(path.extension());
    if (kOurs.contains(extension) || starts_as_image(path)) return true;
    if (kOthers.contains(extension)) of_other_formats.note(path);
    return false;
  }

  void collect(const fs::path& parent, const std::string& name, std::vector<std::string>& found) {
    // A link to a folder above would go round for ever, and take in the other classes.
    const fs::path folder = parent / name;
    const fs::path real = fs::canonical(folder) / "";
    above_.push_back(fs::canonical(parent) / "");
    const auto is_inside = [&](const fs::path& path) { return path.native().starts_with(real.native()); };
    if (std::ranges::none_of(above_, is_inside)) {
      const Entries entries = visible_entries(folder);
      for (const std::string& file : entries.files) {
        if (const fs::path path = folder / file; is_image(path)) found.push_back(path);
      }
      for (const std::string& inner : entries.folders) collect(folder, inner, found);
    }
    above_.pop_back();
  }

  std::vector<fs::path> above_;
};

// A "train" that holds pictures and no folders is a class: the vehicle.
std::optional<fs::path> find_split(const fs::path& folder, std::initializer_list<std::string_view> names) {
  const Entries entries = visible_entries(folder);
  for (const std::string_view name : names) {
    for (const std::string& entry : entries.folders) {
      if (lower_case(entry) == name && !visible_entries(folder / entry).folders.empty()) return folder / entry;
    }
  }
  return std::nullopt;
}

ImageSet labelled(FilesByClass files, const std::vector<std::string>& classes) {
  ImageSet images;
  for (auto& [name, paths] : files) {
    std::ranges::move(std::exchange(paths, {}), std::back_inserter(images.files));
    images.labels.resize(images.files.size(),
                         static_cast<int32_t>(std::ranges::lower_bound(classes, name) - classes.begin()));
  }
  return images;
}

}  // namespace

Dataset list_image_folder(const fs::path& folder, bool validation_only, const DatasetOptions& options) {
  const std::optional<fs::path> train_folder = find_split(folder, {"train", "training"});
  const std::optional<fs::path> validation_folder =
      find_split(folder, {"val", "valid", "validation", "test", "testing"});
  require(train_folder || !validation_folder || validation_only, "{}: it has {}/, but no train/ with class folders",
          folder.string(), validation_folder.value_or("").filename().string());
  Walk walk;
  FilesByClass train =
      validation_only && validation_folder ? FilesByClass() : walk.classes_of(train_folder.value_or(folder));
  FilesByClass validation = validation_folder ? walk.classes_of(*validation_folder) : FilesByClass();

  std::vector<std::string> classes;
  std::vector<std::string> untrained;
  for (const auto& [name, files] : validation) {
    if (!train.contains(name)) untrained.push_back(name);
  }
  for (const auto& [name, files] : train) classes.push_back(name);
  classes.insert(classes.end(), untrained.begin(), untrained.end());
  std::ranges::sort(classes);

  if (!untrained.empty() && !validation_only)
    options.notice(
        fmt::format("These classes have validation images but none to train on: {}", fmt::join(untrained, ", ")));
  for (const auto& [tally, fault] :
       {std::pair{walk.of_other_formats, "neither JPEG nor PNG"}, {walk.unlabelled, "in no class folder"}}) {
    if (tally.count > 0)
      options.notice(fmt::format("Passing over pictures that are {}: {}, such as {}", fault, tally.count, tally.first));
  }
  return {labelled(std::move(train), classes), labelled(std::move(validation), classes), classes};
}

}  // namespace mezzo
