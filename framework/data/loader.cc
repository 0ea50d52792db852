#include "mezzo/framework/data/loader.h"
#include <algorithm>
#include <cmath>
#include <map>

#include "mezzo/framework/data/batch_task.h"
#include "mezzo/framework/data/file_stream.h"
#include "mezzo/framework/data/mirroring.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

void check(const ImageSet& images) {
  if (images.streams()) {
    return require(std::ssize(images.files) == images.size() && std::min(images.height, images.width) >= 1 &&
                       (images.channels == 1 || images.channels == 3),
                   "a set of files needs a label for each, a size, and 1 or 3 channels");
  }
  require(images.size() > 0 && images.channels > 0 && std::ssize(images.pixels) == images.size() * images.image_bytes(),
          "an image set has {} bytes for {} images of {}x{}x{}", images.pixels.size(), images.size(), images.height,
          images.width, images.channels);
}

// With the table that its balance points to.
struct HostSampling : Sampling {
  void balance_by(const std::vector<int32_t>& labels) {
    std::map<int32_t, std::vector<int32_t>> classes;
    for (int32_t image = 0; image < std::ssize(labels); ++image) classes[labels[image]].push_back(image);
    table = {static_cast<int32_t>(classes.size()) + 1};
    for (const auto& [label, images] : classes) table.push_back(table.back() + static_cast<int32_t>(images.size()));
    for (const auto& [label, images] : classes) {
      table.insert(table.end(), images.begin(), images.end());
      balance = {balance.classes + 1, std::max(balance.largest, std::ssize(images)), table.data()};
    }
  }

  std::vector<int32_t> table;
};

std::shared_ptr<HostSampling> sampling_of(const ImageSet& images, const LoaderOptions& options) {
  const Augmentation& augmentation = options.augmentation;
  auto sampling = std::make_shared<HostSampling>(
      HostSampling{{images.size(), options.batch_size, options.seed, options.shuffle, options.augment, options.shard,
                    augmentation.max_shift, augmentation.alternates_mirroring,
                    options.augment && should_mirror(images, augmentation.mirroring)}});
  if (options.balances_classes && options.shuffle && !images.is_multi_label()) sampling->balance_by(images.labels);
  return sampling;
}

// Device memory that holds the stream's next batch whenever the step runs.
Tensor receive(const std::shared_ptr<FileStream>& stream, Device device) {
  Tensor parcel = tensor_to_feed({stream->parcel_bytes()}, DType::kUInt8, device);
  feed_step([stream, parcel] { stream->send(parcel.data()); });
  return parcel;
}

Tensor table_of(const LabelSets& all, Device device) {
  std::vector<uint8_t> marks(all.sets.size() * all.classes);
  for (size_t set = 0; set < all.sets.size(); ++set) {
    for (const int32_t label : all.sets[set]) {
      require(label >= 0 && label < all.classes, "{} is none of the {} classes", label, all.classes);
      marks[set * all.classes + label] = 1;
    }
  }
  Tensor table = Tensor::empty({std::ssize(all.sets), all.classes}, DType::kUInt8, device);
  table.write_bytes(marks.data());
  return table;
}

}  // namespace

bool should_mirror(const ImageSet& images, Mirroring mirroring) {
  return mirroring == Mirroring::kAuto ? !classes_told_by_facing(images) : mirroring == Mirroring::kOn;
}

void check_augmentation(const Augmentation& augmentation) {
  for (const auto& [name, alpha] : {std::pair{"mixup", augmentation.mixup}, {"cutmix", augmentation.cutmix}})
    require(alpha >= 0 && alpha <= 100, "{} must be from 0 to 100, not {}", name, alpha);
  require(augmentation.randaugment >= 0 && augmentation.randaugment <= RandAugmentOp::kMaxMagnitude,
          "randaugment must be from 0 to {}, not {}", RandAugmentOp::kMaxMagnitude, augmentation.randaugment);
  require(augmentation.max_shift >= 0 && augmentation.max_shift <= 4096, "max_shift must be from 0 to 4096, not {}",
          augmentation.max_shift);
}

PixelStatistics imagenet_statistics(int64_t channels) {
  if (channels == 1) return {{114.5F}, {57.6F}};
  return {{123.675F, 116.28F, 103.53F}, {58.395F, 57.12F, 57.375F}};
}

PixelStatistics measure_pixels(const ImageSet& images) {
  check(images);
  if (images.streams()) return imagenet_statistics(images.channels);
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

Loader::Loader(const ImageSet& images, Device device, const LoaderOptions& options)
    : options_(options), format_(images.format()) {
  check(images);
  require(options.batch_size >= 1 && options.batch_size < int64_t{1} << 31, "{} is not a batch size",
          options.batch_size);
  require(!options.shuffle || options.batch_size <= images.size(),
          "a batch of {} is larger than the {} training images", options.batch_size, images.size());
  check_shard(options.shard, images.size(), options.batch_size, options.shuffle);
  require(options.min_crop_area > 0 && options.min_crop_area <= 1,
          "min_crop_area must be above 0 and at most 1, not {}", options.min_crop_area);
  check_augmentation(options.augmentation);
  require(options.augmentation.randaugment == 0 || images.channels == 1 || images.channels == 3,
          "RandAugment takes images of 1 or 3 channels");
  if (images.is_multi_label()) {
    const auto [lowest, highest] = std::ranges::minmax(images.labels);
    require(lowest >= 0 && highest < std::ssize(images.label_sets.sets), "a label is none of the set's label sets");
    label_sets_ = table_of(images.label_sets, device);
    options_.classes = images.label_sets.classes;
  } else if (options.augmentation.mixes()) {
    require(std::ranges::max(images.labels) < options.classes, "mixing needs the number of classes");
  }
  require(options.shuffle || !options.augmentation.mixes(), "mixing needs shuffled batches");
  auto [table, deviation] = options.statistics.mean.empty() ? measure_pixels(images) : options.statistics;
  require(std::ssize(table) == images.channels && deviation.size() == table.size(),
          "the pixel statistics must have a mean and a deviation for each of {} channels", images.channels);
  table.insert(table.end(), deviation.begin(), deviation.end());
  statistics_ = Tensor::from_values(table, {2, images.channels}, DType::kFloat32, device);
  cursor_ = Tensor::zeros({sizeof(int64_t)}, DType::kUInt8, device);
  const std::shared_ptr<HostSampling> sampling = sampling_of(images, options);
  sampling_ = sampling;
  if (images.streams()) {
    stream_ = std::make_shared<FileStream>(images, sampling, options, device);
    return;
  }
  pixels_ = Tensor::empty({images.size(), images.height, images.width, images.channels}, DType::kUInt8, device);
  pixels_.write_bytes(images.pixels.data());
  labels_ = Tensor::from_labels(images.labels, device);
  if (!sampling->table.empty()) balance_ = Tensor::from_labels(sampling->table, device);
}

Batch Loader::next() {
  require(batches_per_epoch() > 0, "next: this rank has no batch");
  name_work("loader");
  const Device device = cursor_.device();
  const Shape shape{options_.batch_size, format_.height, format_.width, format_.channels};
  const bool has_targets = is_multi_label() || options_.augmentation.mixes();
  Batch batch{Tensor::empty(shape, DType::kFloat32, device),
              has_targets ? Tensor::empty({shape[0], options_.classes}, DType::kFloat32, device)
                          : Tensor::empty({shape[0]}, DType::kInt32, device)};
  const Tensor with_op = options_.augmentation.randaugment > 0
                             ? Tensor::empty({RandAugmentOp::kPerImage * batch.images.numel()}, DType::kUInt8, device)
                             : Tensor();
  BatchTask task{*sampling_,
                 options_.augmentation,
                 static_cast<int>(shape[1]),
                 static_cast<int>(shape[2]),
                 static_cast<int>(shape[3]),
                 statistics_.data<float>(),
                 cursor_.data<int64_t>(),
                 batch.images.data<float>(),
                 has_targets ? nullptr : batch.labels.data<int32_t>(),
                 has_targets ? batch.labels.data<float>() : nullptr,
                 has_targets ? options_.classes : 0,
                 is_multi_label() ? label_sets_.data<uint8_t>() : nullptr,
                 with_op.defined() ? with_op.data<uint8_t>() : nullptr};
  const Tensor source = stream_ ? receive(stream_, device) : pixels_;
  if (stream_) {
    const FileStream::Parcel parcel = stream_->parcel_at(source.data());
    task.pixels = parcel.pixels;
    task.labels = parcel.labels;
    task.draws = parcel.draws;
  } else {
    task.pixels = source.data<uint8_t>();
    task.labels = labels_.data<int32_t>();
    if (balance_.defined()) task.sampling.balance.table = balance_.data<int32_t>();
  }
  dispatch(device, [&](auto backend) { make_batch(backend, task); });
  return batch;
}

std::optional<int64_t> Loader::rows_in(int64_t batch) const {
  return std::min(options_.batch_size, sampling_->count - sampling_->first_place_of(batch));
}

void Loader::seek(int64_t batch) {
  require(batch >= 0, "seek: {} is not a batch", batch);
  cursor_.write_bytes(&batch);
  if (stream_) stream_->seek(batch);
}

bool Loader::decodes_on_gpu() const { return stream_ && stream_->decodes_on_gpu(); }

int64_t Loader::batches_per_epoch() const { return sampling_->batches_per_epoch(); }

std::string Loader::name_of_sample(int64_t batch, int64_t row) const {
  const int64_t image = sampling_->draw(batch, row).image;
  return stream_ && image >= 0 ? printable(stream_->file_of(image)) : fmt::format("image {}", image);
}

}  // namespace mezzo
