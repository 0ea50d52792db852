#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace mezzo {

// What a model is shown of each image.
struct ImageFormat {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  // A photograph is cropped at random for training, and to the middle 87.5% otherwise. Others are shown whole.
  bool photographs = false;

  bool operator==(const ImageFormat&) const = default;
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

  int64_t size() const { return std::ssize(labels); }
  int64_t image_bytes() const { return height * width * channels; }
  bool streams() const { return !files.empty(); }
  ImageFormat format() const { return {height, width, channels, photographs}; }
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

  void notice(const std::string& text) const {
    if (on_notice) on_notice(text);
  }
};

// A folder with train/ and val/ or test/, each with a folder of JPEG or PNG files per class; such class folders alone;
// CIFAR's binary batches or IDX files, gzipped or not. Where no such path exists, "cifar10", "cifar100",
// "fashion-mnist" and "mnist" are downloaded, once. Throws InvalidInput, naming the file and the cause.
Dataset load_dataset(const std::filesystem::path& path, const DatasetOptions& options = {});

// The same, for evaluation: `validation` is the data's validation part, or all of it where it has none.
Dataset load_validation(const std::filesystem::path& path, const DatasetOptions& options = {});

// 7,000 training and 1,500 held-out images of Fashion-MNIST (Zalando SE, MIT licence), built into the library.
Dataset sample_dataset(const DatasetOptions& options = {});

// The same images in another format, of 1 or 3 channels.
ImageSet reformat(ImageSet images, const ImageFormat& format);

// Takes the files that cannot be read out of a set. Returns each one's name and the cause.
std::vector<std::string> remove_unreadable(ImageSet& images);

}  // namespace mezzo
