#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/muon/muon.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

LossScaleOptions loss_scale_of(const config::LossScale& scale) {
  return {scale.mode() == config::LossScale::none ? 1 : scale.initial(),
          scale.mode() == config::LossScale::dynamic,
          capped(scale.growth_interval()),
          scale.floor(),
          scale.cap(),
          capped(scale.patience())};
}

Schedule schedule_of(const config::Schedule& schedule, int64_t total_steps) {
  constexpr Decay kDecays[] = {Decay::kConstant, Decay::kLinear, Decay::kCosine, Decay::kStep};
  return {kDecays[schedule.decay()], std::llround(schedule.warmup() * static_cast<double>(total_steps)), total_steps,
          schedule.step_every(), schedule.step_factor()};
}

ParameterGroup group_of(const config::Optimizer& given, const Schedule& schedule) {
  const UpdateRule rule =
      given.kind() == config::Optimizer::sgd ? sgd_rule(given.momentum(), given.nesterov())
      : given.kind() == config::Optimizer::adamw
          ? adamw_rule(given.beta1(), given.beta2(), given.epsilon())
          : muon_rule({given.momentum(), given.nesterov(), capped(given.newton_schulz_steps()), given.fixed_norm()});
  return {{},         rule,
          given.lr(), given.weight_decay(),
          schedule,   given.decays_vectors() ? ParameterFilter() : is_norm_or_bias};
}

// Orthogonal steps suit neither the layer that reads pixels nor the one that gives logits.
std::vector<ParameterGroup> muon_groups(const config::Run& run, const Module& model, const Schedule& schedule) {
  constexpr float kAdamShare = 0.05F;
  ParameterGroup hidden = group_of(run.optimizer(), schedule);
  hidden.of = [stem = model_entry(run.model()).stem, head = head_of(model, run.model())](const NamedTensor& parameter) {
    return is_matrix_or_filter(parameter) && parameter.name != stem && !parameter.name.starts_with(head + ".");
  };
  config::Optimizer others = run.optimizer();
  others.set_kind(config::Optimizer::adamw);
  others.set_lr(others.lr() * kAdamShare);
  others.set_decays_vectors(false);
  return {hidden, group_of(others, schedule)};
}

bool has_name(const NamedTensor& parameter, const std::string& pattern) {
  return fnmatch(pattern.c_str(), parameter.name.c_str(), 0) == 0;
}

ParameterGroup named_group(config::Optimizer settings, const config::Optimizer::Group& own, const Module& model,
                           const Schedule& schedule) {
  require(own.parameters_size() > 0, "an optimizer's group needs parameters");
  for (const std::string& pattern : own.parameters()) {
    require(std::ranges::any_of(model.parameters(), [&](const NamedTensor& each) { return has_name(each, pattern); }),
            "an optimizer's group names '{}', and the model has no such parameter", pattern);
  }
  if (own.has_kind()) settings.set_kind(own.kind());
  if (own.has_momentum()) settings.set_momentum(own.momentum());
  if (own.has_weight_decay()) {
    settings.set_weight_decay(own.weight_decay());
    settings.set_decays_vectors(true);
  }
  require(own.lr_factor() >= 0 && std::isfinite(own.lr_factor()), "lr_factor must be 0 or more, not {}",
          own.lr_factor());
  settings.set_lr(settings.lr() * own.lr_factor());
  ParameterGroup group = group_of(settings, schedule);
  group.of = [own](const NamedTensor& parameter) {
    return std::ranges::any_of(own.parameters(), [&](const std::string& each) { return has_name(parameter, each); });
  };
  return group;
}

// The named groups come last, because the rate that a run reports is its first group's.
void add_named_groups(std::vector<ParameterGroup>& groups, const config::Optimizer& given, const Module& model,
                      const Schedule& schedule) {
  std::vector<ParameterGroup> named;
  for (const config::Optimizer::Group& own : given.group()) named.push_back(named_group(given, own, model, schedule));
  if (named.empty()) return;
  std::vector<NamedTensor> left = model.parameters();
  for (const ParameterGroup& group : named) std::erase_if(left, group.of);
  for (ParameterGroup& group : std::exchange(groups, {})) {
    std::set<std::string> taken;
    std::erase_if(
        left, [&](const NamedTensor& each) { return (!group.of || group.of(each)) && taken.insert(each.name).second; });
    group.of = [taken](const NamedTensor& each) { return taken.contains(each.name); };
    if (!taken.empty()) groups.push_back(group);
  }
  groups.insert(groups.end(), named.begin(), named.end());
}

// It follows closely at first, or a short run's average would be mostly its first weights.
ParameterGroup average_group(float decay, int64_t total_steps) {
  const auto share = [decay](int64_t update) {
    return std::max(9 / static_cast<double>(10 + update) / (1 - decay), 1.0);
  };
  const int64_t until_steady = std::min<int64_t>(std::llround(9 / (1 - decay)), 10'000'000);
  return {.rule = moving_average_rule(decay), .schedule = {std::min(until_steady, total_steps), share}};
}

}  // namespace

void resolve_optimizer(config::Run& run) {
  config::Optimizer& optimizer = *run.mutable_optimizer();
  if (!optimizer.has_kind() && model_entry(run.model()).wants_adamw) optimizer.set_kind(config::Optimizer::adamw);
  const bool sgd = optimizer.kind() == config::Optimizer::sgd;
  const float from_scratch = sgd ? 0.2F : 0.02F;
  const float for_fine_tuning = sgd ? 0.02F : 0.002F;
  if (!optimizer.has_lr())
    optimizer.set_lr(optimizer.kind() == config::Optimizer::adamw ? 1e-3F
                     : !has_first_weights(run)                    ? from_scratch
                                                                  : for_fine_tuning);
  if (!optimizer.has_weight_decay()) optimizer.set_weight_decay(sgd ? 5e-4F : 0.01F);
  if (!optimizer.has_decays_vectors() && optimizer.kind() == config::Optimizer::adamw &&
      model_entry(run.model()).wants_adamw)
    optimizer.set_decays_vectors(false);
  if (!run.loss_scale().has_mode()) {
    const auto stores_fp16 = [](config::Run::Precision mode) {
      return storage_type(precision_from(mode)) == DType::kFloat16;
    };
    const bool has_fp16 =
        stores_fp16(run.precision()) || std::ranges::any_of(run.override(), stores_fp16, &config::Override::precision);
    run.mutable_loss_scale()->set_mode(has_fp16 ? config::LossScale::dynamic : config::LossScale::none);
  }
}

void resolve_fine_tuning(config::Run& run, const ModelCard& pretrained) {
  config::Optimizer& optimizer = *run.mutable_optimizer();
  const ModelEntry& entry = model_entry(pretrained.model);
  const bool is_adamw = optimizer.has_kind() ? optimizer.kind() == config::Optimizer::adamw : entry.wants_adamw;
  if (optimizer.has_lr() || !is_adamw || !entry.fine_tuning_lr || run.freeze() == kBackbone) return;
  optimizer.set_lr(entry.fine_tuning_lr(pretrained));
  if (!optimizer.has_head_lr()) optimizer.set_head_lr(1e-3F);
}

Optimizer make_optimizer(const config::Run& run, Module& model, int64_t total_steps) {
  const config::Optimizer& given = run.optimizer();
  const Schedule schedule = schedule_of(run.schedule(), total_steps);
  std::vector<ParameterGroup> groups = given.kind() == config::Optimizer::muon ? muon_groups(run, model, schedule)
                                                                               : std::vector{group_of(given, schedule)};
  if (given.has_head_lr()) {
    ParameterGroup head = groups.back();
    head.of = [prefix = head_of(model, run.model()) + "."](const NamedTensor& parameter) {
      return parameter.name.starts_with(prefix);
    };
    head.lr = given.head_lr();
    groups.back().of = std::not_fn(head.of);
    groups.push_back(head);
  }
  add_named_groups(groups, given, model, schedule);
  if (run.ema() > 0) groups.push_back(average_group(run.ema(), total_steps));
  return {model, groups, {given.clip_norm(), loss_scale_of(run.loss_scale())}};
}

}  // namespace mezzo
