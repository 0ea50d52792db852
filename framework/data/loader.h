#pragma once

#include "mezzo/framework/data/dataset.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// What each channel's bytes are normalised by.
struct PixelStatistics {
  std::vector<float> mean;
  std::vector<float> deviation;
};
PixelStatistics measure_pixels(const ImageSet& images);

struct LoaderOptions {
  int64_t batch_size = 128;
  // Shuffle each epoch, and leave out the images that do not fill a last batch. Otherwise they come in order, and the
  // last batch is filled up with the label -1, which cross_entropy() ignores.
  bool shuffle = true;
  // Shift by up to 4 pixels each way, and mirror half the images.
  bool augment = false;
  uint64_t seed = 0;
  // By default, the set's own.
  PixelStatistics statistics;
};

struct Batch {
  Tensor images;  // FP32
  Tensor labels;
};

// Holds a set on the device, and makes batches there. Order and augmentation depend on seed, epoch and image alone.
class Loader {
 public:
  Loader(const ImageSet& images, Device device, const LoaderOptions& options = {});

  // Epoch follows epoch. Its place is kept on the device, so it moves on inside a CapturedStep too.
  Batch next();
  // Goes to a batch, counted from the start of the first epoch.
  void seek(int64_t batch);
  int64_t batches_per_epoch() const;

 private:
  LoaderOptions options_;
  Tensor pixels_;
  Tensor labels_;
  Tensor statistics_;
  Tensor cursor_;
};

}  // namespace mezzo
