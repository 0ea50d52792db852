#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "mezzo/framework/image/format.h"

namespace mezzo {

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

  int64_t size() const { return std::ssize(labels); }
  int64_t image_bytes() const { return height * width * channels; }
  bool streams() const { return !files.empty(); }
  ImageFormat format() const { return {height, width, channels, photographs, resizing}; }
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
};

struct DatasetOptions {
  // The side of the square that images are brought to. With 0, images that share one size of at most 128 pixels stay as
  // they are, and others become 224.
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
