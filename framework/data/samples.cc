#include "mezzo/framework/data/samples.h"

#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// Of a batch of tensors like this one. Classes make a vector, as cross_entropy() takes them.
Shape stacked(const Tensor& one, int64_t count, bool is_target) {
  if (is_target && one.dtype() == DType::kInt32 && one.numel() == 1) return {count};
  Shape shape = one.shape();
  shape.insert(shape.begin(), count);
  return shape;
}

}  // namespace

class SampleLoader::Reader {
 public:
  Reader(Samples all, Device where, const SampleLoaderOptions& options)
      : samples(std::move(all)),
        sampling{samples.count, options.batch_size, options.seed, options.shuffle, false, options.shard},
        device(where) {
    require(samples.count >= 1 && samples.read,
            "a set of samples needs a count of 1 or more, and a function to read one");
    require(options.batch_size >= 1 && (!options.shuffle || options.batch_size <= samples.count),
            "the batch size must be from 1 to the {} samples, not {}", samples.count, options.batch_size);
    check_shard(options.shard, samples.count, options.batch_size, options.shuffle);
    first = read(0, 0);
  }

  int64_t size_of_next() const { return std::min(sampling.batch_size, samples.count - sampling.first_place_of(next)); }

  void fill(const Batch& batch) {
    std::vector<std::byte> inputs(batch.images.bytes());
    std::vector<std::byte> targets(batch.labels.bytes());
    for (int64_t place = 0; place < batch.images.size(0); ++place) {
      const int64_t index = sampling.draw(next, place).image;
      const Sample sample = read(index, next / sampling.batches_per_epoch());
      put(sample.input, first.input, index, &inputs[place * first.input.bytes()]);
      put(sample.target, first.target, index, &targets[place * first.target.bytes()]);
    }
    ++next;
    batch.images.write_bytes(inputs.data());
    batch.labels.write_bytes(targets.data());
  }

  Samples samples;
  Sampling sampling;
  Device device;
  Sample first;
  int64_t next = 0;

 private:
  Sample read(int64_t index, int64_t epoch) const {
    Sample sample = samples.read(index, epoch);
    require(sample.input.defined() && sample.target.defined(), "sample {} needs an input and a target", index);
    return sample;
  }

  static void put(const Tensor& tensor, const Tensor& like, int64_t index, void* into) {
    require(tensor.shape() == like.shape() && tensor.dtype() == like.dtype(),
            "sample {} has a tensor of {} {}, where sample 0 has {} {}", index, name_of(tensor.dtype()), tensor.shape(),
            name_of(like.dtype()), like.shape());
    tensor.read_bytes(into);
  }
};

SampleLoader::SampleLoader(Samples samples, Device device, const SampleLoaderOptions& options)
    : reader_(std::make_shared<Reader>(std::move(samples), device, options)) {}

Batch SampleLoader::next() {
  const Sampling& sampling = reader_->sampling;
  require(batches_per_epoch() > 0, "next: this rank has no batch");
  if (!sampling.shuffle && sampling.count % sampling.batch_size != 0 && sampling.count > sampling.batch_size)
    forbid_in_capture("ending an epoch with a smaller batch");
  const auto tensor_for = [&](const Tensor& one, bool is_target) {
    return tensor_to_feed(stacked(one, reader_->size_of_next(), is_target), one.dtype(), reader_->device);
  };
  Batch batch{tensor_for(reader_->first.input, false), tensor_for(reader_->first.target, true)};
  feed_step([reader = reader_, batch] { reader->fill(batch); });
  return batch;
}

void SampleLoader::seek(int64_t batch) {
  forbid_in_capture("seek");
  require(batch >= 0, "seek: {} is not a batch", batch);
  reader_->next = batch;
}

int64_t SampleLoader::batches_per_epoch() const { return reader_->sampling.batches_per_epoch(); }

std::string SampleLoader::name_of_sample(int64_t batch, int64_t row) const {
  return fmt::format("sample {}", reader_->sampling.draw(batch, row).image);
}

}  // namespace mezzo
