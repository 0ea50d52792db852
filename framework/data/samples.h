#pragma once

#include <functional>
#include <memory>

#include "mezzo/framework/data/batch_source.h"

namespace mezzo {

// CPU tensors, of one shape and type throughout a set. A class is an int32 tensor of one element.
struct Sample {
  Tensor input;
  Tensor target;
};

// A data set of your own.
struct Samples {
  int64_t count = 0;
  // Called on the thread that runs the steps. Both numbers count from 0. For blame and resuming to be exact, the
  // sample must depend on them alone.
  std::function<Sample(int64_t index, int64_t epoch)> read;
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
  std::string name_of_sample(int64_t batch, int64_t row) const override;

 private:
  class Reader;
  std::shared_ptr<Reader> reader_;
};

}  // namespace mezzo
