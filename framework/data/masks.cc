#include "mezzo/framework/data/masks.h"

#include <algorithm>

#include "mezzo/framework/data/data_record.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/overlap.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

const Vocabulary kMaskWords = {"mask",  "masks", "label",  "labels",      "annotation", "annotations",  "ann",
                               "annot", "gt",    "truth",  "groundtruth", "seg",        "segmentation", "segmentations",
                               "segs",  "matte", "mattes", "trimap",      "trimaps",    "targets",      "depth"};
const Vocabulary kPictureWords = {"image", "images", "img",    "imgs",  "jpegimages", "photo", "photos",   "pictures",
                                  "input", "inputs", "frames", "scans", "rgb",        "raw",   "original", "originals"};

// What a mask's name shares with its picture's: the words of the stem, without those that say which it is.
std::string core_of(const std::string& file) {
  std::vector<std::string> words = words_of(fs::path(file).stem());
  std::erase_if(words, [](const auto& word) { return kMaskWords.contains(word) || kPictureWords.contains(word); });
  return fmt::to_string(fmt::join(words, " "));
}

bool pair_up(const std::vector<std::string>& pictures, const std::vector<std::string>& masks) {
  std::set<std::string> cores;
  for (const std::string& file : pictures) cores.insert(core_of(file));
  const auto paired = std::ranges::count_if(masks, [&](const auto& file) { return cores.contains(core_of(file)); });
  return 10 * paired >= 9 * std::ssize(masks);
}

// By its own name or its folder's.
bool is_named_as_mask(const std::string& file) {
  return has_word(file.substr(file.rfind('/', file.rfind('/') - 1) + 1), kMaskWords);
}

}  // namespace

// Classes such as mask and no_mask, or mask and face, are left alone.
void require_no_masks_as_class(const FilesByClass& classes, const fs::path& folder) {
  const auto is_of_masks = [](const auto& entry) { return has_word(entry.first, kMaskWords); };
  const bool has_no_others = std::ranges::all_of(
      classes, [&](const auto& entry) { return is_of_masks(entry) || has_word(entry.first, kPictureWords); });
  for (const auto& masks : classes) {
    if (!is_of_masks(masks)) continue;
    for (const auto& pictures : classes) {
      if (is_of_masks(pictures)) continue;
      const bool may_be_worn = has_word(masks.first, {"mask", "label", "truth"});
      const bool are_pictures = has_word(pictures.first, kPictureWords);
      const bool is_suspect = !may_be_worn && (are_pictures || classes.size() == 2);
      require(!(are_pictures && has_no_others) && !(is_suspect && pair_up(pictures.second, masks.second)),
              "{}: {}/ and {}/ are pictures and their masks, as for segmentation, and not two classes. Mezzo needs a "
              "folder for each class, or a table of labels",
              folder.string(), pictures.first, masks.first);
    }
  }
}

void pass_over_masks(FilesByClass& classes, const DatasetOptions& options) {
  std::vector<std::string> passed;
  for (auto& [name, files] : classes) {
    if (has_word(name, kMaskWords)) continue;
    if (std::ranges::none_of(files, is_named_as_mask)) continue;
    std::set<std::string> pictures;
    for (const std::string& file : files) {
      if (!is_named_as_mask(file)) pictures.insert(core_of(file));
    }
    std::erase_if(files, [&](const std::string& file) {
      if (!is_named_as_mask(file) || !pictures.contains(core_of(file))) return false;
      if (options.resumes && options.record) {
        const uint64_t fingerprint = fingerprints_of({.labels = {0}, .files = {file}}, true).front();
        if (options.record->was_trained_on(fingerprint) || options.record->was_held_out(fingerprint)) return false;
      }
      passed.push_back(file);
      return true;
    });
  }
  if (!passed.empty())
    options.notice(
        fmt::format("Passing over masks of other pictures: {}, such as {}", passed.size(), printable(passed.front())));
}

}  // namespace mezzo
