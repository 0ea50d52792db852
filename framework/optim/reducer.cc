#include "mezzo/framework/optim/reducer.h"

#include <algorithm>
#include <ranges>

#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/error.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

Reducer::Reducer(std::shared_ptr<ModelState> model, const Group& group)
    : model_(std::move(model)),
      device_(model_->masters.device()),
      bucket_bytes_(group.world()->options.bucket_bytes),
      averager_(dispatch(device_, [&](auto backend) { return make_averager(backend, group.world()); })) {
  make_buckets();
}

void Reducer::make_buckets() {
  materialize(model_->gradients);
  buckets_.clear();
  bucket_of_.clear();
  int64_t end = model_->gradients.numel();
  Bucket bucket;
  for (const Slot& slot : std::views::reverse(model_->parameters)) {
    if (!slot.is_in_row()) continue;
    bucket_of_[bucket.parameters.emplace_back(slot.tensor).impl().node.get()] = buckets_.size();
    if (slot.offset > 0 && (end - slot.offset) * size_of(DType::kFloat32) < bucket_bytes_) continue;
    bucket.gradients = model_->gradients.alias({end - slot.offset}, slot.offset);
    buckets_.push_back(std::exchange(bucket, {}));
    end = slot.offset;
  }
}

void Reducer::backward(BackwardTarget target, const Tensor& loss, const Tensor& seed) {
  target.sink = this;
  try {
    backward_into(target, loss, seed);
  } catch (const InvalidInput&) {
    send_the_rest();  // the others wait for these
    throw;
  }
  send_the_rest();
}

void Reducer::average_gradients() { send_the_rest(); }

void Reducer::expect(const Node& leaf) {
  if (const auto found = bucket_of_.find(&leaf); found != bucket_of_.end()) ++buckets_[found->second].awaited;
}

void Reducer::deliver(const Node& leaf, const Tensor& gradient) {
  const auto found = bucket_of_.find(&leaf);
  const bool is_ours = found != bucket_of_.end();
  if (gradient.defined())
    (is_ours ? buckets_[found->second].arrived : of_other_leaves_).push_back(leaf.accumulation_of(gradient));
  if (is_ours) --buckets_[found->second].awaited;
  while (sent_ < buckets_.size() && buckets_[sent_].awaited == 0) send(buckets_[sent_++]);
}

// On the side branch, behind the weight gradients that are computed there.
void Reducer::send(Bucket& bucket) {
  const std::vector<Accumulation> arrived = std::exchange(bucket.arrived, {});
  bucket.awaited = 0;
  if (std::ranges::none_of(bucket.parameters, requires_grad)) return;
  const Scoped label(thread_context().work, {"", "all_reduce", true, true});
  run_on_side_branch(device_, [&] {
    dispatch(device_, [&](auto backend) {
      accumulate(backend, arrived);
      averager_->start(bucket.gradients);
    });
  });
}

void Reducer::send_the_rest() {
  while (sent_ < buckets_.size()) send(buckets_[sent_++]);
  sent_ = 0;
  join_side_branch(device_);
  add_to_totals(std::exchange(of_other_leaves_, {}));
  dispatch(device_, [&](auto) { averager_->finish(); });
}

void Reducer::average(const Tensor& totals) {
  dispatch(device_, [&](auto) {
    averager_->start(totals);
    averager_->finish();
  });
}

void Reducer::average_totals(const StepMemory& step) {
  const Tensor totals = Tensor::empty({step.shared_count()}, DType::kFloat32, device_);
  dispatch(device_, [&](auto backend) {
    run_pass(backend, ExchangePass{step, totals.data<float>(), false});
    averager_->start(totals);
    if (model_->fp8->in_use) averager_->start(model_->fp8->amaxes);
    averager_->finish();
    run_pass(backend, ExchangePass{step, totals.data<float>(), true});
  });
}

void Reducer::share_bad_update(const StepMemory& step) {
  const Tensor flag = Tensor::empty({1}, DType::kFloat32, device_);
  run_pass(device_, [&] { return ShardPass{ShardPass::Kind::kTell, step.state, flag.data<float>()}; });
  average(flag);
  run_pass(device_, [&] { return ShardPass{ShardPass::Kind::kHear, step.state, flag.data<float>()}; });
}

void Reducer::share_update(const StepMemory& step, const Shards& shards, const Tensor& average) {
  dispatch(device_, [&](auto backend) {
    averager_->start_gather(shards.parts_of(model_->masters));
    if (average.defined()) averager_->start_gather(shards.parts_of(average));
    run_pass(backend, ShardPass{ShardPass::Kind::kClear, step.state, step.gradients, step.slots.slot_of_block,
                                step.weight_count});
    averager_->finish();
  });
  if (model_->low_copies.defined()) copy_elements(model_->low_copies, model_->masters);
}

}  // namespace mezzo
