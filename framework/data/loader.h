#pragma once

#include "mezzo/framework/data/batch_source.h"
#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// What each channel's bytes are normalised by.
struct PixelStatistics {
  std::vector<float> mean;
  std::vector<float> deviation;
};
// ImageNet's, which pretrained weights expect, for RGB or for grey (1 channel).
PixelStatistics imagenet_statistics(int64_t channels = 3);
// A set that streams is not read for this, and gets ImageNet's.
PixelStatistics measure_pixels(const ImageSet& images);

// kAuto mirrors, unless some classes differ in which way their images face, as left and right arrows do.
enum class Mirroring : uint8_t { kAuto, kOn, kOff };

struct Augmentation {
  // Each of these is off at 0. The alphas of Mixup and CutMix, which blend the images of a batch in pairs. With both,
  // each gets half the batches.
  float mixup = 0;
  float cutmix = 0;
  // The magnitude, up to 30, of two random edits of each image.
  float randaugment = 0;

  // For a loader that augments: how far an image that is no photograph may shift each way, and whether its own
  // reflection fills the gap in place of the mean.
  int max_shift = 4;
  bool reflects_shifts = false;
  // Mirror each image in every other epoch, so that it is seen both ways equally often.
  bool alternates_mirroring = false;
  Mirroring mirroring = Mirroring::kAuto;

  bool mixes() const { return mixup > 0 || cutmix > 0; }
};
bool should_mirror(const ImageSet& images, Mirroring mirroring);
// Throws InvalidInput for a value out of range.
void check_augmentation(const Augmentation& augmentation);

struct LoaderOptions {
  int64_t batch_size = 128;
  // Shuffle each epoch, and leave out the images that do not fill a last batch. Otherwise they come in order, and the
  // last batch is filled up with the label -1, which cross_entropy() ignores.
  bool shuffle = true;
  // Mirror and crop photographs at random, as `augmentation` and their format allow. Others are shifted instead of
  // cropped.
  bool augment = false;
  uint64_t seed = 0;
  // By default, the set's own.
  PixelStatistics statistics;
  // The least share of a photograph's area that a random crop keeps.
  float min_crop_area = 0.08F;
  // Give photographs that are plain JPEG files to the GPU's JPEG engines, where it has them.
  bool decode_on_gpu = true;
  // Ranks share the batches out. Unshuffled, a rank may get fewer than another, or none.
  Shard shard;
  Augmentation augmentation;
  // How many there are, for mixing.
  int64_t classes = 0;
  // With this, a file that cannot be read gives a row like those that fill up a batch. It is called from other threads.
  std::function<void(int64_t image, const std::string& cause)> on_unreadable;
  // Draw every class equally often, where batches are shuffled and an image has one class. An epoch keeps its length.
  bool balances_classes = false;
};

class FileStream;
struct Sampling;

// Makes batches on the device. A set in memory is held there; one of files is decoded a few batches ahead. Order and
// augmentation depend on seed, epoch and image alone.
class Loader : public BatchSource {
 public:
  Loader(const ImageSet& images, Device device, const LoaderOptions& options = {});

  // FP32 images and int32 labels; with mixing or several labels to an image, FP32 targets [batch, classes].
  // Throws InvalidInput for a file that cannot be read.
  Batch next() override;
  void seek(int64_t batch) override;
  int64_t batches_per_epoch() const override;
  std::string name_of_sample(int64_t batch, int64_t row) const override;
  std::optional<int64_t> rows_in(int64_t batch) const override;
  bool is_multi_label() const override { return label_sets_.defined(); }
  bool decodes_on_gpu() const;

 private:
  LoaderOptions options_;
  ImageFormat format_;
  std::shared_ptr<const Sampling> sampling_;
  std::shared_ptr<FileStream> stream_;
  Tensor pixels_;
  Tensor labels_;
  Tensor label_sets_;
  Tensor statistics_;
  Tensor cursor_;
  Tensor balance_;  // its table
};

}  // namespace mezzo
