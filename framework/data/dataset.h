#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "mezzo/framework/image/format.h"

namespace mezzo {

class DataRecord;

// For images with any number of classes each.
struct LabelSets {
  int64_t classes = 0;
  std::vector<std::vector<int32_t>> sets;
};

// Labelled images, which come out in one size. They are in host memory, or stream from `files`.
struct ImageSet {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;  // [images, height, width, channels]
  std::vector<int32_t> labels;
  std::vector<std::string> files;
  bool photographs = false;
  Resizing resizing;
  // If there are any, a label is the place of a set here.
  LabelSets label_sets;
  // Of each image's content, where the set was read by load_dataset() or load_validation().
  std::vector<uint64_t> fingerprints;
  ValueRange range;

  int64_t size() const { return std::ssize(labels); }
  int64_t image_bytes() const { return height * width * channels; }
  bool streams() const { return !files.empty(); }
  ImageFormat format() const { return {height, width, channels, photographs, resizing, range}; }
  bool is_multi_label() const { return label_sets.classes > 0; }
  std::vector<int32_t> classes_of(int64_t image) const {
    return is_multi_label() ? label_sets.sets[labels[image]] : std::vector{labels[image]};
  }
};

struct Dataset {
  ImageSet train;
  ImageSet validation;
  std::vector<std::string> classes;
  // For each file that was skipped, its name and the cause.
  std::vector<std::string> skipped;
  // Whether subjects or copies made the held-out images others than `group_column = "none"` picks.
  bool is_split_by_groups = false;
};

enum class DataPart : uint8_t { kTraining, kValidation, kTest };

// In place of a column's name.
inline constexpr std::string_view kNoColumn = "none";

struct DatasetOptions {
  // The height that images are brought to, and their width unless `image_width` gives it. With 0, images that share one
  // size of at most 128 pixels stay as they are, long pictures keep their shape, and others become 224.
  int64_t image_size = 0;
  // Picks the tenth that is held out, where the data has no validation part.
  uint64_t seed = 0;
  // Leave out files that cannot be read, instead of throwing.
  bool skip_bad_files = false;
  // Hears of downloads, and of what is odd about a folder.
  std::function<void(const std::string&)> on_notice;
  Resizing resizing;
  // A table's cell may hold several labels, and a file may have several rows.
  bool multi_label = false;
  int64_t image_width = 0;
  // Stretching and padding show all of a picture, in training too. Cropping follows `resizing`. By default photographs
  // are cropped, unless they are long or `resizing` keeps them whole.
  std::optional<Fit> fit;
  // In place of all that the size, `resizing`, `fit` and the files' own range of values would settle.
  std::optional<ImageFormat> format;

  // A table's columns, where their names and content do not tell. Columns of 0 and 1 for the classes have commas
  // between. The last two may be "none"; for the group, that also holds for folders and for copies of an image.
  std::string file_column;
  std::string label_column;
  std::string split_column;
  std::string group_column;
  // For load_validation(); by default the validation part, or else the test part.
  std::optional<DataPart> part;

  // Of the model that the data is for. A label that spells one of its classes is that class, whatever it looks like.
  std::vector<std::string> classes;
  // What that model was trained on is not held out, and its own split is kept where the data has none.
  std::shared_ptr<const DataRecord> record;
  // The record's split holds even where the data has another.
  bool resumes = false;
  // 1 or 3. By default, as the files have them.
  int64_t channels = 0;

  void notice(const std::string& text) const {
    if (on_notice) on_notice(text);
  }
};

// A folder with train/ and val/ or test/, each with a folder of pictures per class; such class folders alone; a CSV
// table of files and labels; CIFAR's binary batches or IDX files, gzipped or not. Where no such path exists, "cifar10",
// "cifar100", "fashion-mnist" and "mnist" are downloaded, once. Throws InvalidInput, naming the file and the cause.
Dataset load_dataset(const std::filesystem::path& path, const DatasetOptions& options = {});

// The same, for evaluation: `validation` is the data's validation part, or all of it where it has none.
Dataset load_validation(const std::filesystem::path& path, const DatasetOptions& options = {});

// 7,000 training and 1,500 held-out images of Fashion-MNIST (Zalando SE, MIT licence), built into the library.
Dataset sample_dataset(const DatasetOptions& options = {});

// The same images in another format, of 1 or 3 channels.
ImageSet reformat(ImageSet images, const ImageFormat& format);

// The images whose place `keeps` is true for.
ImageSet subset(const ImageSet& images, const std::function<bool(int64_t image)>& keeps);

// The pictures in a folder and all below it, in the order of their names.
std::vector<std::string> images_in(const std::filesystem::path& folder, const DatasetOptions& options = {});

// Takes the files that cannot be read out of a set. Returns each one's name and the cause.
std::vector<std::string> remove_unreadable(ImageSet& images);

}  // namespace mezzo
