#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace mezzo {

// Labelled images of one size, in host memory.
struct ImageSet {
  int64_t height = 0;
  int64_t width = 0;
  int64_t channels = 0;
  std::vector<uint8_t> pixels;  // [images, height, width, channels]
  std::vector<int32_t> labels;

  int64_t size() const { return std::ssize(labels); }
  int64_t image_bytes() const { return height * width * channels; }
};

struct Dataset {
  ImageSet train;
  ImageSet validation;
  std::vector<std::string> classes;
};

struct DatasetOptions {
  // Images are scaled so that their shorter side is this long, and cropped square about the centre. With 0, images
  // that share one size of at most 128 pixels stay as they are, and others become 224.
  int64_t image_size = 0;
  // Picks the tenth that is held out, where the data has no validation part.
  uint64_t seed = 0;
};

// A folder with train/ and val/ or test/, each with a folder of JPEG or PNG files per class; such class folders alone;
// or IDX files as MNIST names them, gzipped or not. Throws InvalidInput, naming the file and the cause.
Dataset load_dataset(const std::filesystem::path& path, const DatasetOptions& options = {});

// 7,000 training and 1,500 held-out images of Fashion-MNIST (Zalando SE, MIT licence), built into the library.
Dataset sample_dataset(const DatasetOptions& options = {});

}  // namespace mezzo
