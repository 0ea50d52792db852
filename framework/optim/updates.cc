#include "mezzo/framework/optim/updates.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

using Kind = UpdateRule::Kind;

void require_at_least_zero(std::string_view name, float value) {
  require(value >= 0 && std::isfinite(value), "{} must be 0 or more, not {}", name, value);
}

template <class Entry>
Tensor on_device(const std::vector<Entry>& entries, Device device) {
  Tensor bytes = Tensor::empty({std::ssize(entries), sizeof(Entry)}, DType::kUInt8, device);
  bytes.write_bytes(entries.data());
  return bytes;
}

}  // namespace

Updates::Updates(std::shared_ptr<ModelState> model, const std::vector<NamedTensor>& scope,
                 std::vector<ParameterGroup> groups, Group sharded_over)
    : model_(std::move(model)),
      groups_(std::move(groups)),
      shards_(std::move(sharded_over)),
      group_of_(model_->parameters.size(), -1),
      plans_(model_->parameters.size()),
      offsets_(plans_.size(), -1) {
  // An average follows what the others train, so it chooses last.
  std::ranges::stable_partition(groups_, [](const ParameterGroup& group) { return group.rule.kind != Kind::kAverage; });
  require(!groups_.empty() && groups_.front().rule.kind != Kind::kAverage,
          "an optimizer needs a group that trains parameters");
  std::vector<size_t> choice;
  for (const auto& [name, parameter] : scope) {
    const Node& leaf = *parameter.impl().node;
    require(leaf.model == model_.get(), "{} has moved to another model; call to() on this one again", name);
    choice.push_back(leaf.slot);
  }
  for (size_t group = 0; group < groups_.size(); ++group) assign(group, choice);

  const Device device = model_->device();
  std::vector all_plans = plans_;
  all_plans.push_back({.group = rates_.front(), .group_index = 0});
  device_plans_ = on_device(all_plans, device);
  steps_ = on_device(std::vector<SlotStep>(plans_.size()), device);
  counts = on_device(std::vector<int64_t>(plans_.size()), device);
  sizes_ = Tensor::zeros({std::ssize(plans_), 2}, DType::kUInt8, device);
  if (groups_.back().rule.kind == Kind::kAverage) average_buffers = copy_of(model_->staged);
  for (size_t i = 0; i < plans_.size(); ++i) {
    model_->parameters[i].optimizers += plans_[i].owned ? 1 : 0;
    model_->parameters[i].is_averaged = model_->parameters[i].is_averaged || is_averaged(i);
  }
}

Updates::~Updates() {
  for (size_t i = 0; i < plans_.size(); ++i) {
    Slot& slot = model_->parameters[i];
    if (plans_[i].owned && --slot.optimizers == 0) slot.is_averaged = false;
  }
}

std::vector<int> Updates::kinds_kept(size_t slot) const {
  std::vector<int> kinds(plans_[slot].owned ? group_of(slot)->rule.moments : 0);
  std::iota(kinds.begin(), kinds.end(), 0);
  if (is_averaged(slot)) kinds.push_back(kAverage);
  return kinds;
}

Tensor Updates::kept(size_t slot, int which) const {
  if (offsets_[slot] < 0) {
    const auto found = parked_.find({slot, which});
    return found != parked_.end() ? found->second : Tensor();
  }
  const std::vector<Tensor>& whole = shards_.are_several() ? *consolidated_ : moments;
  require(which < std::ssize(whole),
          "the optimizer's state is sharded; call its consolidate() on every rank before one saves it");
  return (which == kAverage ? average : whole[which]).alias(model_->parameters[slot].tensor.shape(), offsets_[slot]);
}

Shards::Range Updates::own_part_of(size_t slot) const {
  return shards_.own_part({offsets_[slot], offsets_[slot] + model_->parameters[slot].tensor.numel()});
}

void Updates::set_kept(size_t slot, int which, const Tensor& values) {
  parked_.erase({slot, which});
  consolidated_->clear();
  if (offsets_[slot] < 0) {
    if (values.defined()) parked_[{slot, which}] = without_fetching(parked_copy(values, {}));
  } else if (which == kAverage) {
    kept(slot, which).copy_from(values.defined() ? values : model_->parameters[slot].tensor);
  } else if (const Shards::Range own = own_part_of(slot); own.size() > 0) {
    const Tensor part = own.part_of(moments[which], shards_.own().begin);
    values.defined() ? part.copy_from(own.part_of(values, offsets_[slot])) : part.fill(0);
  }
}

void Updates::consolidate() {
  consolidated_->clear();
  for (size_t k = 0; shards_.are_several() && k < moments.size(); ++k)
    consolidated_->push_back(shards_.joined(moments[k]));
}

std::function<void()> Updates::outdater() const {
  return [copies = consolidated_] { copies->clear(); };
}

std::vector<int64_t> Updates::read_counts() const {
  std::vector<int64_t> all(plans_.size());
  counts.read_bytes(all.data());
  return all;
}

bool Updates::follow_row() {
  model_->arrange();
  if (arrangement_ == model_->arrangement) return false;
  const OutsideGraph no_op;
  const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
  const Device device = model_->device();
  const std::vector<int64_t> so_far = arrangement_ < 0 ? std::vector<int64_t>(plans_.size()) : read_counts();
  std::vector<std::tuple<size_t, int, Tensor>> earlier;
  std::vector<int32_t> slot_of_block(model_->masters.numel() / ModelState::kBlock, -1);
  size_t most_moments = 0;
  std::vector<Shards::Range> composed;
  consolidate();
  for (size_t i = 0; i < plans_.size(); ++i) {
    const Slot& slot = model_->parameters[i];
    for (const int which : kinds_kept(i)) {
      if (so_far[i] > 0) earlier.emplace_back(i, which, kept(i, which));
      most_moments = std::max<size_t>(most_moments, which + 1);
    }
    offsets_[i] = slot.offset;
    if (slot.is_in_row() && plans_[i].fixed.kind == Kind::kComposed)
      composed.push_back({slot.offset, slot.offset + round_up(slot.tensor.numel(), ModelState::kBlock)});
    if (slot.is_in_row() && plans_[i].owned && (!slot.is_idle || is_averaged(i)))
      std::fill_n(&slot_of_block[slot.offset / ModelState::kBlock], ceil_div(slot.tensor.numel(), ModelState::kBlock),
                  i);
  }
  shards_.cut(model_->masters.numel(), composed);
  consolidated_->clear();
  moments.resize(most_moments);
  for (Tensor& moment : moments) moment = Tensor::zeros({shards_.own().size()}, DType::kFloat32, device);
  if (average_buffers.defined()) average = copy_of(model_->masters);
  for (const auto& [slot, which, values] : earlier) set_kept(slot, which, values);
  slot_of_block_ = on_device(slot_of_block, device);
  arrangement_ = model_->arrangement;
  return true;
}

bool Updates::averages_buffer(size_t buffer) const {
  const auto layer_of = [](const Slot& slot) { return slot.name.substr(0, slot.name.rfind('.') + 1); };
  bool all_are_averaged = average_buffers.defined();
  for (size_t i = 0; i < plans_.size(); ++i) {
    if (is_averaged(i) && layer_of(model_->parameters[i]) == layer_of(model_->buffers[buffer])) return true;
    all_are_averaged = all_are_averaged && is_averaged(i) == plans_[i].owned;
  }
  return all_are_averaged;
}

void Updates::bound(StepLimits& limits) const {
  for (size_t i = 0; i < plans_.size(); ++i) {
    if (!plans_[i].owned || plans_[i].fixed.kind == Kind::kComposed) continue;
    const std::vector<float>& table = group_of(i)->schedule.table();
    const float rate = group_of(i)->lr * plans_[i].lr_factor * (table.empty() ? 1 : std::ranges::max(table));
    limits.largest_rate = std::max(limits.largest_rate, rate);
    limits.largest_decay = std::max(limits.largest_decay, rate * plans_[i].fixed.weight_decay);
  }
}

void Updates::assign(size_t index, const std::vector<size_t>& choice) {
  const ParameterGroup& group = groups_[index];
  const UpdateRule& rule = group.rule;
  const bool averages = rule.kind == Kind::kAverage;
  const Device device = model_->device();
  require_at_least_zero("lr", group.lr);
  require_at_least_zero("weight_decay", group.weight_decay);
  GroupRate& rate = rates_.emplace_back(averages ? 1 - rule.beta1 : group.lr, group.schedule.schedule());
  if (const std::vector<float>& table = group.schedule.table(); !table.empty()) {
    rate.table = curves_.emplace_back(on_device(table, device)).data<float>();
    rate.table_size = std::ssize(table);
  }

  bool takes_any = false;
  for (const size_t slot : choice) {
    SlotPlan& plan = plans_[slot];
    const NamedTensor parameter{model_->parameters[slot].name, model_->parameters[slot].tensor};
    const bool is_free = averages ? plan.owned && !plan.fixed.averaged : !plan.owned;
    if (!is_free || (group.of && !group.of(parameter))) continue;
    takes_any = true;
    if (averages) {
      plan.fixed.averaged = true;
      plan.average = rate;
      continue;
    }
    require(parameter.tensor.rank() >= rule.least_rank, "{} takes parameters of {} axes or more, and {} has shape {}",
            rule.name, rule.least_rank, parameter.name, parameter.tensor.shape());
    const float decay = group.no_decay && group.no_decay(parameter) ? 0 : group.weight_decay;
    plan = {.fixed = {rule.kind, rule.nesterov, false, false, rule.beta1, rule.beta2, rule.epsilon, decay,
                      rule.adds_decay_to_gradient},
            .group = rate,
            .lr_factor = group.lr_factor ? group.lr_factor(parameter) : 1,
            .owned = true,
            .group_index = static_cast<int32_t>(index)};
    require_at_least_zero("lr_factor", plan.lr_factor);
    group_of_[slot] = static_cast<int>(index);
  }
  require(takes_any || !group.of, "the filter of a group with {} takes no parameter that is left", rule.name);
}

void Updates::retune(const std::vector<GroupSettings>& settings) {
  for (int32_t group = 0; group < std::ssize(settings); ++group) {
    const GroupSettings& own = settings[group];
    require_at_least_zero("lr", own.lr);
    require_at_least_zero("weight_decay", own.weight_decay);
    groups_.at(group).rule.kind == Kind::kAdamW ? adamw_rule(own.beta1, own.beta2, own.epsilon) : sgd_rule(own.beta1);
  }
  for (int32_t group = 0; group < std::ssize(settings); ++group) {
    if (group < std::ssize(settings_) && settings_[group] == settings[group]) continue;
    run_pass(model_->device(),
             [&] { return RetunePass{device_plans_.data<SlotPlan>(), group, settings[group], device_plans_.size(0)}; });
  }
  settings_ = settings;
}

const ParameterGroup* Updates::group_of(size_t slot) const {
  return group_of_[slot] < 0 ? nullptr : &groups_[group_of_[slot]];
}

SlotTables Updates::tables() const {
  for (const Tensor& curve : curves_) materialize(curve);  // a graph keeps alive only what it has touched
  return {std::ssize(plans_),      slot_of_block_.data<int32_t>(), device_plans_.data<SlotPlan>(),
          steps_.data<SlotStep>(), counts.data<int64_t>(),         model_->reached.data<float>(),
          sizes_.data<uint8_t>()};
}

std::string Updates::description() const {
  std::vector<std::string> parts;
  for (const ParameterGroup& group : groups_) {
    const Schedule& schedule = group.schedule.schedule();
    parts.push_back(fmt::format("{} ({}, {}) at rate {} with decay {}, warming up for {} of {} steps", group.rule.name,
                                group.rule.beta1, group.rule.beta2, group.lr, group.weight_decay, schedule.warmup_steps,
                                schedule.total_steps));
  }
  return fmt::format("{}", fmt::join(parts, " and "));
}

bool Updates::has_composed() const {
  return std::ranges::any_of(groups_, [](const ParameterGroup& group) { return group.rule.kind == Kind::kComposed; });
}

void Updates::pass(SlotPass::Kind kind, size_t slot, const Tensor& state, const Tensor& from, const Tensor& to,
                   const ParameterUpdate* scalars) const {
  dispatch(state.device(), [&](auto backend) {
    run_pass(backend, SlotPass{kind, state.data<StepState>(), steps_.data<SlotStep>() + slot, from.numel(),
                               from.data<float>(), to.data<float>(), scalars ? scalars->lr.data<float>() : nullptr,
                               scalars ? scalars->count.data<float>() : nullptr});
  });
}

void Updates::propose_for(size_t index, const Tensor& state, std::vector<Proposal>& proposals) const {
  const Slot& slot = model_->parameters[index];
  const UpdateRule& rule = group_of(index)->rule;
  const auto scalar = [&] { return Tensor::empty({}, DType::kFloat32, state.device()); };
  ParameterUpdate update{slot.name,
                         copy_of(slot.tensor),
                         {},
                         empty_like(slot.tensor),
                         scalar(),
                         scalar(),
                         plans_[index].fixed.weight_decay};
  const auto moment = [&](int k) { return moments[k].alias(slot.tensor.shape(), slot.offset - shards_.own().begin); };
  for (int k = 0; k < rule.moments; ++k) update.moments.push_back(copy_of(moment(k)));
  pass(SlotPass::Kind::kUnscale, index, state, slot.part_of(model_->gradients), update.gradient, &update);
  rule.compose(update);

  require(std::ssize(update.moments) == rule.moments, "{}: it must leave {} moments", rule.name, rule.moments);
  for (int k = -1; k < rule.moments; ++k) {
    const Tensor& given = k < 0 ? update.weight : update.moments[k];
    require(given.defined() && given.shape() == slot.tensor.shape() && given.device() == state.device(),
            "{}: the weight and moments of {} must stay {} on {}", rule.name, slot.name, slot.tensor.shape(),
            state.device().name());
    const Tensor values = converted(given, DType::kFloat32);
    pass(SlotPass::Kind::kVet, index, state, values, values);
    proposals.push_back({index, k < 0 ? slot.part_of(model_->masters) : moment(k), values});
  }
  finish_pending_work();  // on this branch of the graph
}

std::vector<Updates::Proposal> Updates::propose(const Tensor& state) const {
  // A larger one's kernels fill the GPU by themselves, and its temporaries would be held for longer.
  constexpr int64_t kSmallParameter = 1 << 20;
  const OpInterior interior;
  std::vector<Proposal> proposals;
  std::vector<std::function<void()>> small_jobs;
  for (size_t i = 0; i < plans_.size(); ++i) {
    const Tensor& parameter = model_->parameters[i].tensor;
    if (!plans_[i].owned || plans_[i].fixed.kind != Kind::kComposed || !requires_grad(parameter) ||
        own_part_of(i).size() == 0)
      continue;
    if (group_of(i)->rule.is_independent && parameter.numel() <= kSmallParameter) {
      small_jobs.emplace_back([&, i] { propose_for(i, state, proposals); });
    } else {
      propose_for(i, state, proposals);
    }
  }
  run_side_by_side(state.device(), small_jobs);
  return proposals;
}

void Updates::adopt(const std::vector<Proposal>& proposals, const Tensor& state) const {
  for (const auto& [slot, target, values] : proposals) pass(SlotPass::Kind::kAdopt, slot, state, values, target);
}

}  // namespace mezzo
