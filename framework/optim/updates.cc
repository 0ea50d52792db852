#include "mezzo/framework/optim/updates.h"

#include <algorithm>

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
                 std::vector<ParameterGroup> groups)
    : model_(std::move(model)),
      groups_(std::move(groups)),
      group_of_(model_->parameters.size(), -1),
      plans_(model_->parameters.size()) {
  // An average follows what the others train, so it chooses last.
  std::ranges::stable_partition(groups_, [](const ParameterGroup& group) { return group.rule.kind != Kind::kAverage; });
  require(!groups_.empty() && groups_.front().rule.kind != Kind::kAverage,
          "an optimizer needs a group that trains parameters");
  std::vector<size_t> choice;
  for (const auto& [name, parameter] : scope) {
    const Node& leaf = *parameter.impl().node;
    require(leaf.reached.defined() && &leaf.reached.impl() == &model_->reached.impl(),
            "{} has moved to another model; call to() on this one again", name);
    choice.push_back(leaf.slot);
  }
  for (size_t group = 0; group < groups_.size(); ++group) assign(group, choice);

  const Device device = model_->device();
  std::vector<int32_t> slot_of_block(model_->masters.numel() / ModelState::kBlock, -1);
  for (int32_t i = 0; const Slot& slot : model_->parameters) {
    std::fill_n(slot_of_block.begin() + slot.offset / ModelState::kBlock,
                ceil_div(slot.tensor.numel(), ModelState::kBlock), plans_[i].owned ? i : -1);
    ++i;
  }
  slot_of_block_ = on_device(slot_of_block, device);
  device_plans_ = on_device(plans_, device);
  steps_ = on_device(std::vector<SlotStep>(plans_.size()), device);
  counts = on_device(std::vector<int64_t>(plans_.size()), device);
  sizes_ = Tensor::zeros({std::ssize(plans_), 2}, DType::kUInt8, device);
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
  while (std::ssize(moments) < rule.moments)
    moments.push_back(Tensor::zeros(model_->masters.shape(), DType::kFloat32, device));
  if (averages && !average.defined()) average = model_->masters.clone();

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
    plan = {.fixed = {rule.kind, rule.nesterov, false, false, rule.beta1, rule.beta2, rule.epsilon, decay},
            .group = rate,
            .lr_factor = group.lr_factor ? group.lr_factor(parameter) : 1,
            .owned = true};
    require_at_least_zero("lr_factor", plan.lr_factor);
    group_of_[slot] = static_cast<int>(index);
  }
  require(takes_any || !group.of, "the filter of a group with {} takes no parameter that is left", rule.name);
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
    pass_over_slot(backend, {kind, state.data<StepState>(), steps_.data<SlotStep>() + slot, from.numel(),
                             from.data<float>(), to.data<float>(), scalars ? scalars->lr.data<float>() : nullptr,
                             scalars ? scalars->count.data<float>() : nullptr});
  });
}

void Updates::propose_for(size_t index, const Tensor& state, std::vector<Proposal>& proposals) const {
  const Slot& slot = model_->parameters[index];
  const UpdateRule& rule = group_of(index)->rule;
  const auto scalar = [&] { return Tensor::empty({}, DType::kFloat32, state.device()); };
  ParameterUpdate update{slot.name,
                         slot.tensor.clone(),
                         {},
                         empty_like(slot.tensor),
                         scalar(),
                         scalar(),
                         plans_[index].fixed.weight_decay};
  for (int k = 0; k < rule.moments; ++k) update.moments.push_back(slot.part_of(moments[k]).clone());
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
    proposals.push_back({index, slot.part_of(k < 0 ? model_->masters : moments[k]), values});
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
    if (!plans_[i].owned || plans_[i].fixed.kind != Kind::kComposed || !requires_grad(parameter)) continue;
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
