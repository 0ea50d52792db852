#include "mezzo/framework/optim/transaction.h"

#include <ranges>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/distributed/world.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/capture/step_notes.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

StepLimits checked(float clip_norm, const LossScaleOptions& options) {
  require(clip_norm >= 0 && std::isfinite(clip_norm), "clip_norm must be 0 or more, not {}", clip_norm);
  // Within these, a scale and its inverse are both normal FP32 numbers.
  for (const float scale : {options.initial, options.floor, options.cap}) {
    require(scale >= 0x1p-64F && scale <= 0x1p64F, "a loss scale must be between 2^-64 and 2^64, not {}", scale);
  }
  require(options.floor <= options.cap, "the loss scale's floor {} is above its cap {}", options.floor, options.cap);
  require(options.growth_interval > 0 && options.patience > 0, "growth_interval and patience must be 1 or more");
  return {clip_norm, options};
}

std::shared_ptr<ModelState> checked(std::shared_ptr<ModelState> state) {
  require(state != nullptr, "call to(device, precision) on the whole model before making an optimizer");
  return state;
}

LossScaler kept_or_fresh(const LossScaler& scaler, const LossScaleOptions& options) {
  const bool can_keep = options.dynamic ? scaler.scale >= std::min(options.floor, options.initial) &&
                                              scaler.scale <= std::max(options.cap, options.initial)
                                        : scaler.scale == options.initial;
  return can_keep ? scaler : LossScaler{options.initial};
}

float* floats_or_null(const std::vector<Tensor>& tensors, size_t index) {
  return index < tensors.size() && tensors[index].defined() ? tensors[index].data<float>() : nullptr;
}

}  // namespace

Transaction::Transaction(Module& module, const std::vector<ParameterGroup>& groups, const OptimizerOptions& options)
    : model_(checked(module.state_)),
      updates_(model_, module.parameters(), groups, options.sharded_over),
      limits_(checked(options.clip_norm,
                      options.loss_scale.value_or(model_->has_fp16() ? LossScaleOptions() : LossScaleOptions::none()))),
      state_(Tensor::empty({sizeof(StepState)}, DType::kUInt8, model_->device())),
      scale_(tensor_on(state_.impl().storage, offsetof(StepState, scaler), {}, DType::kFloat32)),
      guests_(*model_, state_) {
  // What models have done to their buffers so far is no part of its first step.
  for (const auto& model : open_models()) {
    if (model->undecided > 0) continue;
    finish_pending_work();
    copy_elements(model->committed, model->staged);
    model->close_step();
  }
  updates_.follow_row();
  updates_.bound(limits_);
  thread_draws(model_->device());  // they must not come from a graph's pool
  if (!options.loss_scale && !limits_.loss_scale.dynamic) dormant_ = LossScaler{LossScaleOptions().initial};
  const float scale = limits_.loss_scale.initial;
  write({.status = {.loss_scale = scale}, .scaler = {.scale = scale}});  // it waits, so another thread can take over
}

Transaction::~Transaction() { end_gradients(); }

Updates& Transaction::updates() {
  if (updates_.follow_row() && reducer_) reducer_->make_buckets();
  return updates_;
}

StepState Transaction::read() const {
  StepState state;
  state_.read_bytes(&state);
  if (reducer_) reducer_->check();
  return state;
}

void Transaction::write(const StepState& state) const { state_.write_bytes(&state); }

void Transaction::restore(const StepStatus& status, const LossScaler& scaler) {
  abandon();
  const LossScaleOptions& options = limits_.loss_scale;
  if (dormant_ && scaler.scale != 1 && !status.halted) dormant_ = kept_or_fresh(scaler, {});
  StepState state{status, status.halted ? LossScaler{options.initial} : kept_or_fresh(scaler, options),
                  read().pause_after};
  state.status.loss_scale = state.scaler.scale;
  state.status.halted = state.status.paused = false;
  write(state);
  model_->draws.seek(first_draw_of(status.steps));
}

void Transaction::check_loss(const Tensor& loss, const Tensor& weight) const {
  const Device device = state_.device();
  require(!model_->abandoned, "the model has moved since this optimizer was made; make a new one");
  require(loss.numel() == 1 && loss.device() == device, "backward: the loss must be a scalar on {}, not {} on {}",
          device.name(), loss.shape(), loss.device().name());
  // The default scale, 65536, is not an FP16 number.
  require(loss.dtype() == DType::kFloat32, "backward: the loss must be fp32, not {}; reduce it with sum() or mean()",
          name_of(loss.dtype()));
  require(requires_grad(loss),
          "backward: the loss depends on no parameter that is not frozen, or was computed under NoGrad");
  require(!weight.defined() || (weight.numel() == 1 && weight.dtype() == DType::kFloat32 && weight.device() == device),
          "backward: the weight must be an fp32 scalar on {}", device.name());
}

// The tape also shows FP16 that no setting does, such as a cast inside forward().
void Transaction::scale_if_fp16(const Tensor& loss) {
  if (!dormant_ || has_gradients_ || capturing()) return;
  bool has_fp16 = false;
  walk_tape(*loss.impl().node, [&](const Node& node) { has_fp16 = has_fp16 || node.dtype == DType::kFloat16; });
  if (!has_fp16) return;
  StepState state = read();
  state.scaler = *std::exchange(dormant_, std::nullopt);
  state.status.loss_scale = state.scaler.scale;
  write(state);
  limits_.loss_scale = {};
  model_->revision->raise();
}

Tensor Transaction::scale() const {
  return limits_.loss_scale.dynamic || limits_.loss_scale.initial != 1 ? scale_ : Tensor();
}

bool Transaction::trains(const Node& leaf) const {
  return leaf.model == model_.get() && updates_.group_of(leaf.slot) != nullptr;
}

// What a plain backward() has left in its totals gets the scale too.
void Transaction::begin_gradients() {
  updates();
  was_decided_by_partner_ = false;
  if (std::exchange(has_gradients_, true)) return;
  ++model_->undecided;
  for (const Slot& slot : model_->parameters) {
    Node& leaf = *slot.tensor.impl().node;
    if (!trains(leaf) || leaf.scale.defined()) continue;
    leaf.scale = scale();
    if (leaf.scale.defined() && std::exchange(leaf.has_true_gradient, false))
      copy_elements(slot.total, pointwise(Op::kMultiply, slot.total, scale_));
  }
}

void Transaction::end_gradients() {
  partners_.clear();
  of_last_backward_ = {};
  if (!std::exchange(has_gradients_, false)) return;
  --model_->undecided;
  for (const Slot& slot : model_->parameters) {
    Node& leaf = *slot.tensor.impl().node;
    if (!trains(leaf)) continue;
    leaf.scale = {};
    leaf.has_true_gradient = leaf.has_true_gradient && !slot.is_in_row();
  }
}

Tensor Transaction::seed_for(const Tensor& loss, const Tensor& weight) {
  name_work("optimizer");
  const uint64_t now = thread_context().stamp;
  // A stamp from another thread means nothing here.
  if (stamp_of_last_decision_ > now) stamp_of_last_decision_ = 0;
  OverflowQuery of_forward;
  std::ranges::copy(loss.impl().provenance.ranges, of_forward.ranges);
  for (StampRange& ops : of_forward.ranges) {
    // Within this step, an op's check may have run under a later op's stamp.
    if (ops.last > stamp_of_last_decision_) ops.last = std::numeric_limits<uint64_t>::max();
    if (ops.first > now) ops = {};
  }
  Tensor seed = empty_like(loss);
  run_pass(loss.device(), [&] {
    of_forward.cells = overflow_cells(loss.device());
    return LossNote{
        state_.data<StepState>(), node_of(loss) ? nullptr : loss.data<float>(), floats_or_null({weight}, 0), of_forward,
        of_last_backward_,        model_->draws.counter.data<DrawCounter>(),    seed.data<float>()};
  });
  of_last_backward_ = of_forward;
  return seed;
}

void Transaction::backward(const Partners& partners, const Tensor& loss, const Tensor& weight, bool shares) {
  Transaction& first = *partners.front();
  for (const auto& each : partners) {
    each->check_loss(loss, weight);
    const auto is_same = [](const auto& earlier, const auto& now) { return earlier.lock() == now; };
    require(!each->has_gradients_ || std::ranges::equal(each->partners_, partners, is_same),
            "backward: until their step(), optimizers must take each loss in the same company");
    for (size_t i = 0; partners.size() > 1 && i < each->model_->parameters.size(); ++i) {
      const Slot& slot = each->model_->parameters[i];
      require(std::ranges::count_if(partners,
                                    [&](const auto& other) { return other->trains(*slot.tensor.impl().node); }) <= 1,
              "backward: two of the optimizers train {}", slot.name);
    }
  }
  first.scale_if_fp16(loss);
  for (const auto& each : partners) {
    each->model_->revision->watch();
    if (StepNotes* step = thread_context().step; step != nullptr && each->group_.size() > 1)
      step->gather = [group = each->group_](const std::string& own) { return group.gather(own); };
    each->begin_gradients();
    each->partners_.assign(partners.begin(), partners.end());
    each->has_own_gradients_ = !each->reducer_ || !shares || partners.size() > 1;
  }
  if (!node_of(loss) || !node_of(loss)->traits.runs_in_backward) materialize(loss);
  const bool loss_is_late = node_of(loss) != nullptr;
  if (weight.defined()) materialize(weight);
  finish_checks();  // or an overflow that they find would pass for one of backward
  Tensor seed;
  for (const auto& each : std::views::reverse(partners)) seed = each->seed_for(loss, weight);
  first.guests_.note_backward();
  begin_phase();
  for (const auto& each : partners)
    *std::rbegin(each->of_last_backward_.ranges) = {thread_context().stamp, std::numeric_limits<uint64_t>::max()};

  const auto takes = [&](const Node& node) {
    return node.is_leaf() && (node.model == nullptr ||
                              std::ranges::any_of(partners, [&](const auto& each) { return each->trains(node); }));
  };
  const BackwardTarget target{takes, first.scale()};
  if (!first.has_own_gradients_) {
    first.reducer_->backward(target, loss, seed);
  } else if (shares && partners.size() == 1 && execution().fuse && !first.model_->gradients_are_lent &&
             !first.updates_.has_composed()) {
    first.unadded_ = UnaddedGradients::backward(*first.model_, target, loss, seed);
  } else {
    backward_into(target, loss, seed);
  }
  for (size_t i = 0; loss_is_late && i < partners.size(); ++i)
    run_pass(loss.device(), [&] {
      return LossNote{partners[i]->state_.data<StepState>(), loss.data<float>(), floats_or_null({weight}, 0)};
    });
  begin_phase();
}

StepMemory Transaction::memory(const Tensor& terms) const {
  const bool has_totals = !terms.defined() || has_memory(model_->gradients);
  if (!has_totals && thread_context().step != nullptr) model_->steps_without_totals = true;
  return {state_.data<StepState>(),
          updates_.tables(),
          limits_,
          of_last_backward_,
          model_->masters.numel(),
          model_->masters.data<float>(),
          has_totals ? model_->gradients.data<float>() : nullptr,
          floats_or_null(updates_.moments, 0),
          floats_or_null(updates_.moments, 1),
          floats_or_null({updates_.average}, 0),
          model_->staged.numel(),
          model_->staged.data<float>(),
          model_->committed.data<float>(),
          model_->draws.counter.data<DrawCounter>(),
          terms.defined() ? terms.data() : nullptr};
}

StepMemory Transaction::own_memory(const Tensor& terms) const {
  return memory(terms).within(updates_.shards().own().begin, updates_.shards().own().end);
}

void Transaction::take_from(const Transaction& other, PartnerPass::Kind kind) const {
  run_pass(state_.device(),
           [&] { return PartnerPass{kind, state_.data<StepState>(), other.state_.data<StepState>()}; });
}

Transaction::Scanned Transaction::scan(bool with_guests) {
  updates();
  const Device device = state_.device();
  Scanned scanned;
  // A GPU's kernels add them as they read.
  if (device.is_cuda() && !reducer_ && !model_->gradients_are_lent)
    scanned.unadded = std::exchange(unadded_, {}).lock();
  if (scanned.unadded) model_->gradients.impl().storage->pending = nullptr;
  finish_pending_work();
  name_work("optimizer");
  if (scanned.unadded) {
    const WorkScope scope(device);
    if_cuda(device, [&](auto cuda) { scanned.terms = list_terms(cuda, scanned.unadded->terms(), model_->reached); });
  }
  if (reducer_ && has_own_gradients_) reducer_->average_gradients();
  if (with_guests) guests_.vet(reducer_.get());
  scanned.scans = dispatch(device, [&](auto backend) {
    const StepMemory step = memory(scanned.terms);
    if (reducer_) reducer_->average_totals(step);
    if (model_->fp8->in_use) run_pass(backend, fp8_pass(false, step.state, *model_));
    return scan_step(backend, step, device);
  });
  const bool is_sharded = updates_.shards().are_several();
  if (updates_.has_composed() || is_sharded) decide(scanned, true);
  if (updates_.has_composed()) scanned.proposals = updates_.propose(state_);
  if (is_sharded) dispatch(device, [&](auto) { reducer_->share_bad_update(memory({})); });
  return scanned;
}

void Transaction::decide(const Scanned& scanned, bool dry) const {
  dispatch(state_.device(), [&](auto backend) { decide_step(backend, own_memory(scanned.terms), scanned.scans, dry); });
}

void Transaction::commit(const Scanned& scanned) {
  dispatch(state_.device(), [&](auto backend) {
    const StepMemory step = own_memory(scanned.terms);
    const bool is_sharded = updates_.shards().are_several();
    decide_step(backend, step, scanned.scans, false);
    updates_.adopt(scanned.proposals, state_);
    commit_step(backend, step, is_sharded ? Tensor() : model_->low_copies);
    if (is_sharded) reducer_->share_update(memory({}), updates_.shards(), updates_.average);
    if (model_->fp8->in_use) run_pass(backend, fp8_pass(true, step.state, *model_));
    if (!updates_.average_buffers.defined() || model_->buffers.empty()) return;
    BufferPass follow = buffer_pass(BufferPass::Kind::kFollow, step.state, *model_, updates_.average_buffers);
    follow.rate = updates_.last_group();
    run_pass(backend, follow);
  });
  std::vector<Tensor> updated;
  for (size_t i = 0; i < model_->parameters.size(); ++i) {
    const Slot& slot = model_->parameters[i];
    if (updates_.group_of(i) == nullptr || slot.is_idle) continue;
    updated.push_back(slot.tensor);
    if (slot.low.defined()) updated.push_back(slot.low);
  }
  feed_step([updated, outdate = updates_.outdater()] {
    std::ranges::for_each(updated, note_write);
    outdate();
  });
  end_gradients();
  model_->close_step();
  stamp_of_last_decision_ = thread_context().stamp_of_last_step = thread_context().stamp;
}

void Transaction::step() {
  if (std::exchange(was_decided_by_partner_, false)) return;
  require(has_gradients_, "step: call the optimizer's backward(loss) first");
  Partners all;
  for (const auto& entry : partners_) {
    if (auto partner = entry.lock(); partner && partner->has_gradients_) all.push_back(std::move(partner));
  }
  for (const auto& each : all)
    require(!each->holds_average_, "step: the model holds its averaged weights; end the AveragedWeights first");
  const std::shared_ptr<Transaction>& first = all.front();
  std::vector<Scanned> scanned;
  for (const auto& each : all) {
    if (each != first) each->take_from(*first, PartnerPass::Kind::kFollow);
    scanned.push_back(each->scan(each == first));
  }
  for (size_t i = 0; all.size() > 1 && i < all.size(); ++i) all[i]->decide(scanned[i], true);
  for (size_t i = 0; all.size() > 1 && i < all.size() * all.size(); ++i)
    all[i / all.size()]->take_from(*all[i % all.size()], PartnerPass::Kind::kOverflow);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i]->commit(scanned[i]);
    all[i]->was_decided_by_partner_ = all[i].get() != this;
  }
  first->guests_.settle();
  begin_phase();
}

void Transaction::abandon() {
  if (has_gradients_) guests_.undo();
  model_->undo_step();
  if (!has_gradients_) return;
  end_gradients();
  StepState state = read();
  state.window = {};
  state.bad_update = state.bad_fp8_scale = false;
  write(state);
  for (const Draws* draws : {&std::as_const(model_->draws), &thread_draws(state_.device())})
    draws->seek(draws->read().of_this_step);
}

void Transaction::distribute(const Group& group) {
  if (!group.is_launched() || reducer_) return;
  updates();
  const std::string own = fmt::format(
      "{} and {} values in {}, with {}{} moments{}, on {}", model_->masters.numel(), model_->staged.numel(),
      model_->low_copies.defined() ? name_of(model_->low_copies.dtype()) : "fp32", updates_.moments.size(),
      updates_.shards().are_several() ? " sharded" : "", updates_.average.defined() ? " and an average" : "",
      state_.device().is_cuda() ? state_.device().description() : "the CPU");
  group.require_alike(own);
  group.require_alike(updates_.description());

  const auto broadcast = [&](const Tensor& tensor) {
    if (!tensor.defined() || tensor.numel() == 0) return;
    const WorkScope scope(tensor.device());
    group.world()->broadcast(tensor);
  };
  if (!updates_.shards().are_several()) std::ranges::for_each(updates_.moments, broadcast);
  for (const Tensor& tensor :
       {model_->masters, model_->staged, updates_.counts, state_, model_->fp8->scales, updates_.average,
        updates_.average_buffers, model_->draws.counter, thread_draws(state_.device()).counter})
    broadcast(tensor);
  for (const Slot& slot : model_->parameters) {
    if (slot.is_in_row()) continue;
    const Tensor values = copy_of(moved(without_fetching(slot.tensor), state_.device()));
    broadcast(values);
    slot.tensor.copy_from(moved(values, Device::cpu()));
  }
  model_->refresh_copies();
  model_->set_seed(std::stoull(group.gather(std::to_string(model_->draws.seed)).front()));
  set_rank_of_draws(group.rank());
  group_ = group;
  reducer_ = std::make_unique<Reducer>(model_, group);
  model_->revision->raise();
}

// A recorded step has the limits built in, so they leave room for any usual schedule.
void Transaction::retune(const std::vector<GroupSettings>& settings) {
  updates_.retune(settings);
  for (const GroupSettings& group : settings) {
    const float decay = group.lr * group.weight_decay;
    if (group.lr <= limits_.largest_rate && decay <= std::max(limits_.largest_decay, 1.0F)) continue;
    limits_.largest_rate = std::max(limits_.largest_rate, std::max(group.lr, 1.0F) * 0x1p10F);
    limits_.largest_decay = std::max(limits_.largest_decay, decay);
    model_->revision->raise();
  }
}

void Transaction::swap_average() {
  // Until the first update, the weights are their own average.
  const bool has_begun = read().status.updates() > 0;
  holds_average_ = !holds_average_;
  if (!has_begun) return;
  const auto swap = [](const Tensor& live, const Tensor& average) {
    if (!average.defined()) return;
    const Tensor values = copy_of(without_fetching(live));
    live.copy_from(average);
    average.copy_from(values);
  };
  for (size_t i = 0; i < model_->parameters.size(); ++i) {
    if (updates_.is_averaged(i)) swap(model_->parameters[i].tensor, updates_.kept(i, Updates::kAverage));
  }
  for (size_t i = 0; i < model_->buffers.size(); ++i) {
    if (updates_.averages_buffer(i))
      swap(model_->buffers[i].tensor, model_->buffers[i].part_of(updates_.average_buffers));
  }
}

}  // namespace mezzo
