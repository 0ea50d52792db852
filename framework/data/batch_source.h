#pragma once

#include <functional>
#include <string>

#include <map>
#include <optional>
#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// A model's inputs, and what its outputs are held against. Any may be missing.
struct Batch {
  // One of `named`. Throws InvalidInput if there is none.
  const Tensor& operator[](const std::string& name) const;
  // Its rows, by the first tensor that it has.
  int64_t size() const;

  Tensor images;
  Tensor labels;
  std::map<std::string, Tensor> named;
};

// Runs a model on the batch, and returns the loss.
using LossOfBatch = std::function<Tensor(const Batch&)>;

class BatchSource {
 public:
  virtual ~BatchSource() = default;

  // Epoch follows epoch. It moves on inside a CapturedStep too.
  virtual Batch next() = 0;
  // Goes to a batch, counted from the start of the first epoch.
  virtual void seek(int64_t batch) = 0;
  virtual int64_t batches_per_epoch() const = 0;
  // For a source whose batches have a few shapes: a number for those of the next `count`, to give to a CapturedStep.
  virtual uint64_t form_of_next(int64_t /*count*/ = 1) { return 0; }
  // What blame calls one row of a batch.
  virtual std::string name_of_sample(int64_t batch, int64_t row) const;
  // For a source that fills a batch up: how many rows at its start are samples.
  virtual std::optional<int64_t> rows_in(int64_t /*batch*/) const { return std::nullopt; }
  // Whether its labels are a 0 or 1 for each class, as [batch, classes].
  virtual bool is_multi_label() const { return false; }
};

// Throws InvalidInput unless the shard is one of its ranks and, if shuffled, every rank can fill a batch.
void check_shard(Shard shard, int64_t count, int64_t batch_size, bool shuffle);

// A tensor for a function given to feed_step() to write. It shares no memory with a graph's temporaries.
Tensor tensor_to_feed(Shape shape, DType dtype, Device device);

}  // namespace mezzo
