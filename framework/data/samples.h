#pragma once

#include <functional>
#include <memory>

#include "mezzo/framework/data/batch_source.h"

namespace mezzo {

// CPU tensors, which become a batch's images, labels and named ones. All samples of a set have the same, each of one
// shape and type unless it is padded. A class is an int32 tensor of one element.
struct Sample {
  Tensor input;
  Tensor target;
  std::map<std::string, Tensor> named;
};

// A data set of your own.
struct Samples {
  int64_t count = 0;
  // Called on the thread that runs the steps. Both numbers count from 0. For blame and resuming to be exact, the
  // sample must depend on them alone.
  std::function<Sample(int64_t index, int64_t epoch)> read;
  // For rows of unequal length: the tensors, by name or as "input" and "target", whose first axis varies, and the value
  // that each is filled up with. It grows to the least of `lengths` that all rows of the batch fit.
  std::map<std::string, float> padding;
  std::vector<int64_t> lengths;
};

struct SampleLoaderOptions {
  int64_t batch_size = 128;
  // Shuffle each epoch, and leave out the samples that do not fill a last batch. Otherwise that batch is smaller.
  bool shuffle = true;
  uint64_t seed = 0;
  // As for a Loader.
  Shard shard;
};

// Stacks samples into batches on the device.
class SampleLoader : public BatchSource {
 public:
  SampleLoader(Samples samples, Device device, const SampleLoaderOptions& options = {});

  Batch next() override;
  void seek(int64_t batch) override;
  int64_t batches_per_epoch() const override;
  uint64_t form_of_next(int64_t count = 1) override;
  std::string name_of_sample(int64_t batch, int64_t row) const override;

 private:
  class Reader;
  std::shared_ptr<Reader> reader_;
};

}  // namespace mezzo
