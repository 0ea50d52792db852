#include "mezzo/vision/recipe.h"
#include <algorithm>
#include <cmath>

#include <sstream>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/net/hub.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/models/layers.h"
#include "mezzo/models/onnx/onnx_model.h"
#include "mezzo/vision/test_views.h"

namespace mezzo {
namespace {

void freeze_layers(const config::Run& run, Module& model) {
  if (run.freeze() == kBackbone) {
    const std::string head = head_of(model, run.model());
    require(!head.empty(), "freeze: {} names no head; give its layers", run.model());
    model.freeze();
    return model.layer(head).unfreeze();
  }
  std::istringstream names(replaced(run.freeze(), ",", " "));
  for (std::string name; names >> name;) model.layer(name).freeze();
  const auto trains = [](const NamedTensor& parameter) { return requires_grad(parameter.tensor); };
  require(run.freeze().empty() || std::ranges::any_of(model.parameters(), trains),
          "freeze: no parameter is left to train");
}

}  // namespace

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

  require(run.drop_path() >= 0 && run.drop_path() < 1, "drop_path must be at least 0 and below 1, not {}",
          run.drop_path());
  require(run.ema() >= 0 && run.ema() < 1, "ema must be at least 0 and below 1, not {}", run.ema());
  require(run.optimizer().head_lr() >= 0 && std::isfinite(run.optimizer().head_lr()),
          "head_lr must be 0 or more, not {}", run.optimizer().head_lr());
  require(run.early_stop() == 0 || run.validate_each_epoch(), "early_stop needs validate_each_epoch");

  for (const config::Override& change : run.override()) {
    require(!change.layer().empty() || !change.op().empty(), "an override needs a layer or an op");
    if (!change.op().empty()) parse_op(change.op());
  }
  check_augmentation(train_options(run).augmentation);

  // The optimizer knows its own limits.
  config::Run resolved = run;
  if (!run.has_model()) resolved.set_model(default_model(true));
  resolved.mutable_optimizer()->clear_head_lr();
  resolved.mutable_optimizer()->clear_group();
  resolve_optimizer(resolved);
  const Scoped unchanged(random_state(), random_state());
  Linear smallest(1, 1);
  smallest.to(Device::cpu());
  make_optimizer(resolved, smallest, 1);
}

void resolve_config(config::Run& run, const Dataset& data, int ranks) {
  if (!run.has_model()) run.set_model(default_model(is_small(data.train.format()), run.data().empty()));
  run.set_fit(fit_of(data.train.format()));
  if (std::filesystem::exists(run.data())) run.set_data(std::filesystem::absolute(run.data()).string());
  if (data.train.is_multi_label()) run.set_multi_label(true);
  if (!run.init().empty() && !run.init().starts_with(kHubPrefix))
    run.set_init(std::filesystem::absolute(run.init()).string());
  if (is_onnx_file(run.model()) && run.init().empty())
    run.set_model(std::filesystem::absolute(run.model()).lexically_normal().string());
  if (!run.has_batch_size())
    run.set_batch_size(std::clamp<int64_t>(data.train.size() / run.accumulate() / ranks / 8,
                                           std::min<int64_t>(data.train.size(), 2), 128));
  if (!run.has_epochs()) {
    const int64_t per_epoch =
        planned_steps(data, {.batch_size = run.batch_size(), .accumulate = int64_t{run.accumulate()} * ranks});
    run.set_epochs(run.max_steps() > 0 ? ceil_div(run.max_steps(), per_epoch) : 8);
  }
  const bool has_own_rate = run.optimizer().has_lr();
  resolve_optimizer(run);
  // SGD's usual rate suits batches of 128. The gradient of a smaller one now and then blows the weights up.
  if (!has_own_rate && !has_first_weights(run) && run.optimizer().kind() == config::Optimizer::sgd &&
      !run.optimizer().has_clip_norm() && int64_t{run.batch_size()} * run.accumulate() * ranks < 128)
    run.mutable_optimizer()->set_clip_norm(1);
}

Device device_of(const config::Run& run, const Group& group) {
  const bool is_open = group.is_launched() && (run.device() == "auto" || run.device() == "cuda");
  return is_open && group.device().is_cuda() ? group.device() : Device::parse(run.device());
}

ModelCard usual_card(const std::string& model, Size2 image_size) {
  const ImageFormat format{image_size.height, image_size.width, 3};
  return {model, is_small(format), numbered_classes(is_small(format) ? 10 : 1000), format};
}

ModelCard card_for(const config::Run& run, const Dataset& data) {
  return {run.model(),         is_small(data.train.format()), data.classes,
          data.train.format(), measure_pixels(data.train),    data.train.is_multi_label()};
}

Precision precision_from(config::Run::Precision value) { return parse_precision(config::Run::Precision_Name(value)); }

Precision precision_of(const config::Run& run) { return precision_from(run.precision()); }

TrainOptions train_options(const config::Run& run) {
  TrainOptions options{run.epochs(), run.max_steps(), run.batch_size(), run.accumulate(), run.augment(), run.seed()};
  options.numerics_every = run.numerics_every();
  // The registry's networks are known to keep normalised images in range, and a short run would feel the look.
  options.checks_first_batch = is_onnx_file(run.model());
  options.min_crop_area = run.min_crop_area();
  options.on_overflow = run.on_overflow() == config::Run::skip ? OnOverflow::kSkip : OnOverflow::kPromote;
  options.checkpoint_every = run.checkpoint_every();
  options.augmentation = {run.mixup(),
                          run.cutmix(),
                          run.randaugment(),
                          capped(run.max_shift()),
                          run.reflect_shifts(),
                          run.alternate_mirroring(),
                          static_cast<Mirroring>(run.mirror())};
  options.balances_classes = run.class_weights() == config::Run::balanced;
  options.early_stop = run.early_stop();
  options.validates_average = run.ema() > 0;
  options.validates_each_epoch = run.validate_each_epoch();
  options.answering = averaged_over(run.tta());
  for (const std::string& fault : run.inject()) options.faults.push_back(Fault::parse(fault));
  return options;
}

std::unique_ptr<Module> new_model(const config::Run& run, ModelCard card, bool blank) {
  manual_seed(run.seed());
  card.options["drop_path"] = run.drop_path();
  return blank ? build_blank(card) : model_entry(card.model).build(card);
}

std::unique_ptr<Module> make_model(const config::Run& run, ModelCard card, Device device, bool blank) {
  std::unique_ptr<Module> model = new_model(run, std::move(card), blank);
  set_up_model(run, *model, device);
  return model;
}

void set_up_model(const config::Run& run, Module& model, Device device) {
  const bool is_imported = dynamic_cast<OnnxModel*>(&model) != nullptr;
  bool drops = false;
  model.visit([&](Module& layer) { drops = drops || dynamic_cast<DropPath*>(&layer) != nullptr; });
  require(drops || run.drop_path() == 0, "drop_path: {} {}", run.model(),
          is_imported ? "keeps the rate that it was exported with" : "has no residual branch to drop");
  model.to(device, precision_of(run));
  freeze_layers(run, model);
  if (run.recompute()) require(recompute_blocks(model) > 0, "recompute: {} has no blocks in a Sequential", run.model());
  for (const config::Override& change : run.override()) {
    Module& layer = change.layer().empty() ? model : model.layer(change.layer());
    const Precision precision = precision_from(change.precision());
    change.op().empty() ? layer.set_precision(precision) : layer.set_precision(parse_op(change.op()), precision);
  }
}

}  // namespace mezzo
