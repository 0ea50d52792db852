// Tells a folder's splits and classes apart.

#include <algorithm>
#include <ranges>

#include "mezzo/framework/data/folder_walk.h"
#include "mezzo/framework/data/labels.h"
#include "mezzo/framework/data/masks.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/data/table_columns.h"
#include "mezzo/framework/image/image.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

using Words = std::vector<std::string_view>;

const Words kTrainingWords = {"train", "training"};
const Words kValidationWords = {"val", "valid", "validation", "test", "testing"};
const Words kTestWords = {"test", "testing"};

// A folder that is named as a split.
struct Split {
  fs::path path;
  std::string affixes;  // "seg_*" for seg_train
};

// In the order of the words.
std::vector<Split> folders_named(const fs::path& folder, const Words& words) {
  std::vector<Split> found;
  const std::vector<std::string> names = visible_entries(folder).folders;
  for (const std::string_view word : words) {
    for (const std::string& name : names) {
      std::string affixes = lower_case(name);
      if (const size_t at = affixes.find(word); at != std::string::npos)
        found.push_back({folder / name, affixes.replace(at, word.size(), "*")});
    }
  }
  return found;
}

// An archive is often unpacked into a folder of its own name.
fs::path unwrapped(const fs::path& split) {
  const std::vector<std::string> inner = visible_entries(split).folders;
  return inner.size() == 1 && inner.front() == split.filename() ? split / inner.front() : split;
}

// A "train" that holds pictures and no folders is a class: the vehicle.
bool holds_folders(const Split& split) { return !visible_entries(unwrapped(split.path)).folders.empty(); }

struct Splits {
  std::optional<fs::path> training;
  std::vector<fs::path> validation;  // the likeliest first
};

std::string hint_at_tables(const fs::path& folder) {
  for (const std::string& name : visible_entries(folder).files) {
    if (lower_case(name).ends_with(".csv"))
      return fmt::format(". If the labels are in a table, give that, as in {}", (folder / name).string());
  }
  return "";
}

// Longer names, such as seg_train, count only in pairs that differ by that word alone.
Splits splits_of(const fs::path& folder, bool for_tests) {
  const std::vector<Split> held_out = folders_named(folder, for_tests ? kTestWords : kValidationWords);
  const auto partners = [&](const std::string& affixes) {
    std::vector<Split> found = held_out;
    std::erase_if(found, [&](const Split& split) { return split.affixes != affixes; });
    return found;
  };
  std::vector<Split> candidates = folders_named(folder, kTrainingWords);
  std::ranges::stable_partition(candidates, [](const Split& split) { return split.affixes == "*"; });
  Splits splits;
  std::string affixes = "*";
  for (const Split& split : candidates) {
    const bool has_partner = !partners(split.affixes).empty();
    if (splits.training || (split.affixes != "*" && !has_partner)) continue;
    require(holds_folders(split) || !has_partner, "{}: {}/ holds no class folders, so its pictures have no labels{}",
            folder.string(), split.path.filename().string(), hint_at_tables(folder));
    if (holds_folders(split)) splits.training = unwrapped(split.path);
    affixes = split.affixes;
  }
  for (const Split& split : partners(affixes)) {
    if (holds_folders(split)) splits.validation.push_back(unwrapped(split.path));
  }
  return splits;
}

FilesByClass required_classes(FolderWalk& walk, const fs::path& split) {
  FilesByClass classes = walk.classes_of(split);
  require(!classes.empty(), "{}: found no IDX files, no CIFAR batches, and no class folders with {} files{}",
          split.string(), kImageFormats, hint_at_tables(split));
  return classes;
}

// Empty if its pictures have no labels. Tiny ImageNet has them in one folder, beside a list.
FilesByClass validation_classes(FolderWalk& walk, const fs::path& split, const DatasetOptions& options) {
  static const std::set<std::string> kNoClasses = {"images", "imgs", "unknown", "unlabeled", "unlabelled"};
  const Entries entries = visible_entries(split);
  if (entries.folders.size() > 1 || !kNoClasses.contains(lower_case(entries.folders.front())))
    return required_classes(walk, split);
  const auto list = std::ranges::find_if(entries.files, is_named_as_table);
  if (list == entries.files.end()) {
    options.notice(fmt::format("Passing over {}, whose pictures have no labels", printable(split)));
    return {};
  }
  const Listing listed =
      read_label_table(split / *list, {.skip_bad_files = true, .on_notice = options.on_notice}, true);
  FilesByClass classes;
  for (int64_t i = 0; i < listed.images.size(); ++i)
    classes[listed.classes[listed.images.labels[i]]].push_back(listed.images.files[i]);
  return classes;
}

// Such as day/{cat,dog} and night/{cat,dog}.
void report_inner_classes(const fs::path& folder, const DatasetOptions& options) {
  std::set<std::vector<std::string>> inner;
  const std::vector<std::string> outer = visible_entries(folder).folders;
  for (auto name = outer.begin(); name != outer.end() && inner.size() < 2; ++name) {
    const std::vector<std::string> folders = visible_entries(unwrapped(folder / *name)).folders;
    if (folders.size() < 2) return;
    inner.insert(folders);
  }
  if (outer.size() > 1 && inner.size() == 1)
    options.notice(
        fmt::format("Warning: the classes are taken to be {}, but each holds the same folders: {}. If those are the "
                    "classes, name the outer ones train and val",
                    first_few(outer), first_few(*inner.begin())));
}

// The folder within its class's that a picture lies in; empty if there is none.
std::string inner_folder_of(const std::string& file, const fs::path& split) {
  const size_t start = file.find('/', (split / "").native().size()) + 1;
  const size_t end = file.find('/', start);
  return end != std::string::npos ? file.substr(start, end - start) : "";
}

// Folders within the classes are the split, as in cat/train, or else subjects. One or two names are neither.
void read_inner_folders(Listing& listing) {
  std::set<std::string> names;
  for (const Listing::Entry& entry : listing.entries) names.insert(entry.subject);
  const bool are_parts = std::ranges::all_of(names, [](const auto& name) { return part_named(name).has_value(); }) &&
                         std::ranges::count(names, std::optional(DataPart::kTraining), part_named) > 0;
  names.erase("");
  for (Listing::Entry& entry : listing.entries) {
    if (are_parts) entry.is_held_out = part_named(entry.subject) != DataPart::kTraining;
    if (are_parts || names.size() < 3) entry.subject.clear();
  }
  listing.source_of_subjects = "the folders within the classes";
}

}  // namespace

Listing list_image_folder(const fs::path& folder, bool for_evaluation, const DatasetOptions& options) {
  const Splits splits = splits_of(folder, options.part == DataPart::kTest);
  if (!splits.training && !splits.validation.empty() && !for_evaluation)
    fail("{}: it has {}/, but no train/ with class folders", folder.string(),
         splits.validation.front().filename().string());
  FolderWalk walk;
  FilesByClass validation;
  for (const fs::path& split : splits.validation) {
    if (validation.empty()) validation = validation_classes(walk, split, options);
  }
  FilesByClass train;
  const fs::path training = splits.training.value_or(holds_folders({folder}) ? unwrapped(folder) : folder);
  if (!for_evaluation || validation.empty()) {
    train = required_classes(walk, training);
    if (!splits.training) report_inner_classes(folder, options);
    if (options.classes.empty()) require_no_masks_as_class(train, training);
  }

  Spellings spellings;
  for (FilesByClass* part : {&train, &validation}) {
    pass_over_masks(*part, options);
    for (const auto& [name, files] : *part) spellings[name] += std::ssize(files);
  }
  const std::map<std::string, std::string> classes = classes_of_spellings(spellings, false, options);
  const auto all_names = std::views::values(classes);
  const std::set<std::string> names(all_names.begin(), all_names.end());
  require(for_evaluation || names.size() >= 2,
          "{}: there is only one class, '{}'; give the folder that holds a folder for each class{}", folder.string(),
          *names.begin(), hint_at_tables(folder));

  Listing listing{.classes = {names.begin(), names.end()}, .skipped = walk.report(options)};
  for (FilesByClass* part : {&train, &validation}) {
    for (auto& [name, files] : *part) {
      const int64_t label = std::ranges::lower_bound(listing.classes, classes.at(name)) - listing.classes.begin();
      for (std::string& file : files) {
        listing.entries.push_back({part == &validation, validation.empty() ? inner_folder_of(file, training) : ""});
        listing.images.files.push_back(std::move(file));
        listing.images.labels.push_back(static_cast<int32_t>(label));
      }
    }
  }
  read_inner_folders(listing);
  return listing;
}

}  // namespace mezzo
