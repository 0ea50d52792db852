#include "mezzo/framework/data/loader.h"
#include <algorithm>
#include <cmath>

#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

void check(const ImageSet& images) {
  require(images.size() > 0 && images.channels > 0 && std::ssize(images.pixels) == images.size() * images.image_bytes(),
          "an image set has {} bytes for {} images of {}x{}x{}", images.pixels.size(), images.size(), images.height,
          images.width, images.channels);
}

}  // namespace

PixelStatistics measure_pixels(const ImageSet& images) {
  check(images);
  PixelStatistics statistics;
  const double count = static_cast<double>(images.pixels.size()) / static_cast<double>(images.channels);
  for (int64_t c = 0; c < images.channels; ++c) {
    uint64_t sum = 0;
    uint64_t squares = 0;
    for (size_t i = c; i < images.pixels.size(); i += images.channels) {
      sum += images.pixels[i];
      squares += uint64_t{images.pixels[i]} * images.pixels[i];
    }
    const double mean = static_cast<double>(sum) / count;
    statistics.mean.push_back(static_cast<float>(mean));
    // A constant channel must not divide by 0.
    statistics.deviation.push_back(
        static_cast<float>(std::sqrt(std::max(static_cast<double>(squares) / count - mean * mean, 1.0))));
  }
  return statistics;
}

Loader::Loader(const ImageSet& images, Device device, const LoaderOptions& options) : options_(options) {
  check(images);
  require(options.batch_size >= 1 && options.batch_size < int64_t{1} << 31, "{} is not a batch size",
          options.batch_size);
  require(!options.shuffle || options.batch_size <= images.size(),
          "a batch of {} is larger than the {} training images", options.batch_size, images.size());
  auto [table, deviation] = options.statistics.mean.empty() ? measure_pixels(images) : options.statistics;
  require(std::ssize(table) == images.channels && deviation.size() == table.size(),
          "the pixel statistics must have a mean and a deviation for each of {} channels", images.channels);
  table.insert(table.end(), deviation.begin(), deviation.end());
  statistics_ = Tensor::from_values(table, {2, images.channels}, DType::kFloat32, device);
  pixels_ = Tensor::empty({images.size(), images.height, images.width, images.channels}, DType::kUInt8, device);
  pixels_.write_bytes(images.pixels.data());
  labels_ = Tensor::from_labels(images.labels, device);
  cursor_ = Tensor::zeros({sizeof(int64_t)}, DType::kUInt8, device);
}

Batch Loader::next() {
  const Device device = pixels_.device();
  Shape shape = pixels_.shape();
  shape[0] = options_.batch_size;
  Batch batch{Tensor::empty(shape, DType::kFloat32, device), Tensor::empty({shape[0]}, DType::kInt32, device)};
  const BatchRecipe recipe{pixels_.data<uint8_t>(),
                           labels_.data<int32_t>(),
                           statistics_.data<float>(),
                           cursor_.data<int64_t>(),
                           batch.images.data<float>(),
                           batch.labels.data<int32_t>(),
                           pixels_.size(0),
                           shape[1],
                           shape[2],
                           shape[3],
                           shape[0],
                           batches_per_epoch(),
                           options_.seed,
                           options_.shuffle,
                           options_.augment};
  dispatch(device, [&](auto backend) { make_batch(backend, recipe); });
  return batch;
}

void Loader::seek(int64_t batch) {
  require(batch >= 0, "seek: {} is not a batch", batch);
  cursor_.write_bytes(&batch);
}

int64_t Loader::batches_per_epoch() const {
  return options_.shuffle ? labels_.numel() / options_.batch_size : ceil_div(labels_.numel(), options_.batch_size);
}

}  // namespace mezzo
