#include "mezzo/vision/recipe.h"
#include <algorithm>
#include <cmath>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/models/layers.h"
#include "mezzo/ops/muon/muon.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {
namespace {

int32_t capped(uint32_t count) { return static_cast<int32_t>(std::min<uint32_t>(count, INT32_MAX)); }

Precision precision_from(config::Run::Precision value) { return parse_precision(config::Run::Precision_Name(value)); }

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

// Orthogonal steps suit neither the layer that reads pixels nor the one that gives logits.
std::vector<ParameterGroup> muon_groups(const config::Run& run, const Schedule& schedule) {
  constexpr float kAdamShare = 0.05F;
  const config::Optimizer& given = run.optimizer();
  const auto is_hidden = [name = run.model()](const NamedTensor& parameter) {
    const ModelEntry& entry = model_entry(name);
    return is_matrix_or_filter(parameter) && parameter.name != entry.stem &&
           !parameter.name.starts_with(entry.head + ".");
  };
  return {{is_hidden, muon_rule({given.momentum(), given.nesterov()}), given.lr(), given.weight_decay(), schedule},
          {{},
           adamw_rule(given.beta1(), given.beta2(), given.epsilon()),
           given.lr() * kAdamShare,
           given.weight_decay(),
           schedule,
           is_norm_or_bias}};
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
                     : run.init().empty()                         ? from_scratch
                                                                  : for_fine_tuning);
  if (!optimizer.has_weight_decay()) optimizer.set_weight_decay(sgd ? 5e-4F : 0.01F);
  if (!run.loss_scale().has_mode()) {
    const bool has_fp16 = run.precision() == config::Run::fp16 ||
                          std::ranges::count(run.override(), config::Run::fp16, &config::Override::precision) > 0;
    run.mutable_loss_scale()->set_mode(has_fp16 ? config::LossScale::dynamic : config::LossScale::none);
  }
}

void check_config(const config::Run& run) {
  if (run.has_model()) model_entry(run.model());
  require(!run.has_epochs() || run.epochs() >= 1, "epochs must be 1 or more");
  require(!run.has_batch_size() || run.batch_size() >= 1, "batch_size must be 1 or more");
  require(run.accumulate() >= 1, "accumulate must be 1 or more");
  require(run.label_smoothing() >= 0 && run.label_smoothing() < 1,
          "label_smoothing must be at least 0 and below 1, not {}", run.label_smoothing());
  require(run.schedule().warmup() >= 0 && run.schedule().warmup() <= 1,
          "warmup is a share of the steps, from 0 to 1, not {}", run.schedule().warmup());
  require(run.min_crop_area() > 0 && run.min_crop_area() <= 1, "min_crop_area must be above 0 and at most 1, not {}",
          run.min_crop_area());

  for (const config::Override& change : run.override()) {
    require(!change.layer().empty() || !change.op().empty(), "an override needs a layer or an op");
    if (!change.op().empty()) parse_op(change.op());
  }
  train_options(run);

  // The optimizer knows its own limits.
  config::Run resolved = run;
  if (!run.has_model()) resolved.set_model(default_model(true));
  resolve_optimizer(resolved);
  const Scoped unchanged(random_state(), random_state());
  Linear smallest(1, 1);
  smallest.to(Device::cpu());
  make_optimizer(resolved, smallest, 1);
}

std::string data_name(const config::Run& run) {
  return run.data().empty() ? "the embedded sample of Fashion-MNIST" : run.data();
}

DatasetOptions data_options(const config::Run& run, const Notify& notify) {
  return {run.image_size(), run.seed(), run.skip_bad_files(), notify};
}

Dataset load_data(const config::Run& run, const Notify& notify) {
  const DatasetOptions options = data_options(run, notify);
  return run.data().empty() ? sample_dataset(options) : load_dataset(run.data(), options);
}

void resolve_config(config::Run& run, const Dataset& data, int ranks) {
  if (!run.has_model()) run.set_model(default_model(data.train.width <= kSmallImageSize, run.data().empty()));
  if (std::filesystem::exists(run.data())) run.set_data(std::filesystem::absolute(run.data()).string());
  if (!run.init().empty()) run.set_init(std::filesystem::absolute(run.init()).string());
  if (!run.has_batch_size())
    run.set_batch_size(std::clamp<int64_t>(data.train.size() / run.accumulate() / ranks / 8,
                                           std::min<int64_t>(data.train.size(), 2), 128));
  if (!run.has_epochs()) {
    const int64_t per_epoch =
        planned_steps(data, {.batch_size = run.batch_size(), .accumulate = int64_t{run.accumulate()} * ranks});
    run.set_epochs(run.max_steps() > 0 ? ceil_div(run.max_steps(), per_epoch) : 8);
  }
  resolve_optimizer(run);
}

Device device_of(const config::Run& run, const Group& group) {
  const bool is_open = group.is_launched() && (run.device() == "auto" || run.device() == "cuda");
  return is_open && group.device().is_cuda() ? group.device() : Device::parse(run.device());
}

ModelCard usual_card(const std::string& model, int64_t image_size) {
  const bool is_small = image_size <= kSmallImageSize;
  return {model, is_small, numbered_classes(is_small ? 10 : 1000), {image_size, image_size, 3}};
}

ModelCard card_for(const config::Run& run, const Dataset& data) {
  return {run.model(), data.train.width <= kSmallImageSize, data.classes, data.train.format(),
          measure_pixels(data.train)};
}

Precision precision_of(const config::Run& run) { return precision_from(run.precision()); }

TrainOptions train_options(const config::Run& run) {
  TrainOptions options{run.epochs(), run.max_steps(), run.batch_size(), run.accumulate(), run.augment(), run.seed()};
  options.numerics_every = run.numerics_every();
  options.min_crop_area = run.min_crop_area();
  options.on_overflow = run.on_overflow() == config::Run::skip ? OnOverflow::kSkip : OnOverflow::kPromote;
  options.checkpoint_every = run.checkpoint_every();
  for (const std::string& fault : run.inject()) options.faults.push_back(Fault::parse(fault));
  return options;
}

std::unique_ptr<Module> make_model(const config::Run& run, const ModelCard& card, Device device) {
  manual_seed(run.seed());
  std::unique_ptr<Module> model = model_entry(card.model).build(card);
  model->to(device, precision_of(run));
  if (run.recompute()) require(recompute_blocks(*model) > 0, "recompute: {} has no blocks in a Sequential", card.model);
  for (const config::Override& change : run.override()) {
    Module& layer = change.layer().empty() ? *model : model->layer(change.layer());
    const Precision precision = precision_from(change.precision());
    change.op().empty() ? layer.set_precision(precision) : layer.set_precision(parse_op(change.op()), precision);
  }
  return model;
}

Optimizer make_optimizer(const config::Run& run, Module& model, int64_t total_steps) {
  const config::Optimizer& given = run.optimizer();
  const Schedule schedule = schedule_of(run.schedule(), total_steps);
  const LossScaleOptions loss_scale = loss_scale_of(run.loss_scale());
  if (given.kind() == config::Optimizer::sgd) {
    return Sgd(model, {given.lr(), given.momentum(), given.nesterov(), given.weight_decay(), schedule,
                       given.clip_norm(), loss_scale});
  }
  if (given.kind() == config::Optimizer::muon)
    return {model, muon_groups(run, schedule), {given.clip_norm(), loss_scale}};
  return AdamW(model, {given.lr(), given.beta1(), given.beta2(), given.epsilon(), given.weight_decay(), schedule,
                       given.clip_norm(), loss_scale});
}

LossFunction make_loss(const config::Run& run) {
  return [smoothing = run.label_smoothing()](const Tensor& logits, const Tensor& labels) {
    return cross_entropy(logits, labels, {.label_smoothing = smoothing});
  };
}

}  // namespace mezzo
