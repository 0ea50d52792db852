#pragma once

#include <unordered_map>

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/distributed/averager.h"
#include "mezzo/framework/optim/kernels.h"
#include "mezzo/framework/optim/shards.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// Averages the flat gradients over the ranks, a bucket at a time. Buckets go from the end of the parameters, where
// backward starts, and strictly in order, so that ranks whose tapes differ still agree.
class Reducer final : private LeafSink {
 public:
  Reducer(std::shared_ptr<ModelState> model, const Group& group);

  // Backward, with each bucket sent as soon as it is complete.
  void backward(BackwardTarget target, const Tensor& loss, const Tensor& seed);
  // After the model's row has changed.
  void make_buckets();
  // All buckets, as they are.
  void average_gradients();
  // The loss, the buffers, what was reached and what FP8 casts saw, so that every rank decides the step alike.
  void average_totals(const StepMemory& step);
  // An FP32 tensor of the same size on every rank.
  void average(const Tensor& totals);
  // For a sharded optimizer: before the decision, and after the commit.
  void share_bad_update(const StepMemory& step);
  void share_update(const StepMemory& step, const Shards& shards, const Tensor& average);
  void check() const { averager_->check(); }

 private:
  struct Bucket {
    Tensor gradients;
    std::vector<Tensor> parameters;
    int64_t awaited = 0;
    std::vector<Accumulation> arrived;
  };

  void expect(const Node& leaf) override;
  void deliver(const Node& leaf, const Tensor& gradient) override;
  void send(Bucket& bucket);
  void send_the_rest();

  std::shared_ptr<ModelState> model_;
  Device device_;
  int64_t bucket_bytes_;
  std::unique_ptr<Averager> averager_;
  std::vector<Bucket> buckets_;
  std::unordered_map<const Node*, size_t> bucket_of_;
  size_t sent_ = 0;
  std::vector<Accumulation> of_other_leaves_;
};

}  // namespace mezzo
