#include "mezzo/framework/optim/transaction.h"

#include <deque>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/distributed/world.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/capture/capture.h"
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
      updates_(model_, module.parameters(), groups),
      limits_(checked(options.clip_norm,
                      options.loss_scale.value_or(model_->has_fp16() ? LossScaleOptions() : LossScaleOptions::none()))),
      state_(Tensor::empty({sizeof(StepState)}, DType::kUInt8, model_->device())) {
  if (!options.loss_scale && !limits_.loss_scale.dynamic) dormant_ = LossScaler{LossScaleOptions().initial};
  const float scale = limits_.loss_scale.initial;
  write({.status = {.loss_scale = scale}, .scaler = {.scale = scale}});  // it waits, so another thread can take over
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
  model_->seek_draws(status.steps);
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

Tensor Transaction::seed_for(const Tensor& loss, const Tensor& weight) {
  name_work("optimizer");
  Context& context = thread_context();
  const uint64_t since = std::max(std::min(loss.impl().provenance.since, context.stamp), stamp_of_last_backward_ + 1);
  first_stamp_ = std::exchange(has_gradients_, true) ? first_stamp_ : since;
  Tensor seed = empty_like(loss);
  dispatch(loss.device(), [&](auto backend) {
    seed_backward(backend,
                  {state_.data<StepState>(), node_of(loss) ? nullptr : loss.data<float>(), floats_or_null({weight}, 0),
                   overflow_flag(loss.device()), since, model_->draws.counter.data<uint64_t>(), seed.data<float>()});
  });
  ++context.stamp;
  return seed;
}

void Transaction::backward(const Tensor& loss, const Tensor& weight, bool shares) {
  check_loss(loss, weight);
  model_->revision->watch();
  scale_if_fp16(loss);
  model_->awaits_decision = true;
  // A stamp from another thread means nothing here.
  if (stamp_of_last_backward_ >= thread_context().stamp) stamp_of_last_backward_ = 0;
  if (!node_of(loss) || !node_of(loss)->traits.runs_in_backward) materialize(loss);
  const bool loss_is_late = node_of(loss) != nullptr;
  if (weight.defined()) materialize(weight);
  finish_checks();  // or an overflow that they find would pass for one of backward
  const Tensor seed = seed_for(loss, weight);

  std::deque<Scoped<bool>> left_out;
  for (size_t slot = 0; slot < model_->parameters.size(); ++slot) {
    if (updates_.group_of(slot) == nullptr)
      left_out.emplace_back(model_->parameters[slot].tensor.impl().node->frozen, true);
  }
  has_own_gradients_ = !reducer_ || !shares;
  if (shares && !reducer_ && execution().fuse && !model_->gradients_are_lent && !updates_.has_composed()) {
    unadded_ = UnaddedGradients::backward(*model_, loss, seed);
  } else {
    has_own_gradients_ ? mezzo::backward(loss, seed) : reducer_->backward(loss, seed);
  }
  if (loss_is_late) {
    dispatch(loss.device(), [&](auto backend) {
      seed_backward(backend, {state_.data<StepState>(), loss.data<float>(), floats_or_null({weight}, 0)});
    });
  }
  stamp_of_last_backward_ = thread_context().stamp++;
}

// Null unless this step's kernels are to add them.
std::shared_ptr<const UnaddedGradients> Transaction::take_unadded() {
  if (!state_.device().is_cuda() || reducer_ || model_->gradients_are_lent) return nullptr;
  std::shared_ptr<const UnaddedGradients> unadded = std::exchange(unadded_, {}).lock();
  if (unadded) model_->gradients.impl().storage->pending = nullptr;
  return unadded;
}

StepMemory Transaction::memory(const Tensor& terms) const {
  return {state_.data<StepState>(),
          updates_.tables(),
          updates_.first_group(),
          limits_,
          overflow_flag(state_.device()),
          first_stamp_,
          model_->masters.numel(),
          model_->masters.data<float>(),
          model_->gradients.data<float>(),
          floats_or_null(updates_.moments, 0),
          floats_or_null(updates_.moments, 1),
          floats_or_null({updates_.average}, 0),
          model_->staged.numel(),
          model_->staged.data<float>(),
          model_->committed.data<float>(),
          model_->draws.counter.data<uint64_t>(),
          terms.defined() ? terms.data() : nullptr};
}

Fp8Pass Transaction::fp8_pass(bool is_decided) const {
  const Fp8Scales& fp8 = *model_->fp8;
  return {is_decided, state_.data<StepState>(), fp8.scales.size(0), fp8.scales.data<Fp8Scale>(),
          fp8.amaxes.data<Fp8Amax>()};
}

void Transaction::step() {
  require(has_gradients_, "step: call the optimizer's backward(loss) first");
  require(!holds_average_, "step: the model holds its averaged weights; end the AveragedWeights first");
  const std::shared_ptr<const UnaddedGradients> unadded = take_unadded();
  finish_pending_work();
  name_work("optimizer");
  const Device device = state_.device();
  Tensor terms;
  if (unadded) {
    const WorkScope scope(device);
    if_cuda(device, [&](auto cuda) { terms = list_terms(cuda, unadded->terms(), model_->reached); });
  }
  if (reducer_ && has_own_gradients_) reducer_->average_gradients();
  const bool composes = updates_.has_composed();
  const Tensor scans = dispatch(device, [&](auto backend) {
    const StepMemory step = memory(terms);
    if (reducer_) reducer_->average_totals(step);
    if (model_->fp8->in_use) pass_over_scales(backend, fp8_pass(false));
    Tensor found = scan_step(backend, step, device);
    if (composes) decide_step(backend, step, found, true);
    return found;
  });
  const auto proposals = composes ? updates_.propose(state_) : std::vector<Updates::Proposal>();
  dispatch(device, [&](auto backend) {
    const StepMemory step = memory(terms);
    decide_step(backend, step, scans, false);
    updates_.adopt(proposals, state_);
    commit_step(backend, step, model_->low_copies);
    if (model_->fp8->in_use) pass_over_scales(backend, fp8_pass(true));
  });
  has_gradients_ = false;
  model_->close_step();
  stamp_of_last_backward_ = thread_context().stamp_of_last_step = thread_context().stamp++;
}

void Transaction::abandon() {
  model_->undo_step();
  if (!std::exchange(has_gradients_, false)) return;
  StepState state = read();
  state.window = {};
  state.bad_update = state.bad_fp8_scale = false;
  write(state);
  model_->seek_draws(state.status.steps);
}

std::vector<Tensor> Transaction::tensors() const {
  std::vector<Tensor> all = updates_.moments;
  all.insert(all.end(), {model_->masters, model_->staged, updates_.counts, state_, model_->fp8->scales});
  if (updates_.average.defined()) all.push_back(updates_.average);
  return all;
}

void Transaction::distribute(const Group& group) {
  if (!group.is_launched() || reducer_) return;
  const std::string own =
      fmt::format("{} and {} values in {}, with {} moments{}, on {}", model_->masters.numel(), model_->staged.numel(),
                  model_->low_copies.defined() ? name_of(model_->low_copies.dtype()) : "fp32", updates_.moments.size(),
                  updates_.average.defined() ? " and an average" : "",
                  state_.device().is_cuda() ? state_.device().description() : "the CPU");
  group.require_alike(own);
  group.require_alike(updates_.description());

  for (const Tensor& tensor : tensors()) {
    const WorkScope scope(tensor.device());
    if (tensor.numel() > 0) group.world()->broadcast(tensor);
  }
  model_->refresh_copies();
  model_->set_seed(std::stoull(group.gather(std::to_string(model_->draws.seed)).front()));
  const DrawCounter draws{first_draw_of(read().status.steps), static_cast<uint64_t>(group.rank())};
  model_->draws.counter.write_bytes(&draws);
  group_ = group;
  reducer_ = std::make_unique<Reducer>(model_, group);
  model_->revision->raise();
}

void Transaction::swap_average() {
  // Until the first update, the weights are their own average.
  const bool has_begun = read().status.updates() > 0;
  holds_average_ = !holds_average_;
  for (size_t i = 0; has_begun && i < model_->parameters.size(); ++i) {
    if (!updates_.is_averaged(i)) continue;
    const Slot& slot = model_->parameters[i];
    const Tensor weight = slot.tensor.clone();
    slot.tensor.copy_from(slot.part_of(updates_.average));
    slot.part_of(updates_.average).copy_from(weight);
  }
}

}  // namespace mezzo
