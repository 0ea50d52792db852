#pragma once

#include <algorithm>
#include <memory>

#include "mezzo/framework/train/trainer.h"
#include "mezzo/models/registry.h"
#include "mezzo/ops/conv/conv.h"
#include "mezzo/vision/run_config.pb.h"

namespace mezzo {

// Turns a run's config into the library's objects.

using Notify = std::function<void(const std::string&)>;

// Images with no more pixels than a square of this side get the small stem.
inline constexpr int64_t kSmallImageSize = 64;
constexpr bool is_small(const ImageFormat& format) {
  return format.height * format.width <= kSmallImageSize * kSmallImageSize;
}

// Of a config that gives one.
inline Size2 image_size_of(const config::Run& run) {
  return {run.image_size(), run.image_width() > 0 ? run.image_width() : run.image_size()};
}

inline constexpr std::string_view kBackbone = "backbone";

constexpr std::string_view name_of_init(Wording wording) {
  return wording == Wording::kCommandLine ? "--init" : "the config's init";
}

// A config's counts are unsigned, and the library's are not.
constexpr int32_t capped(uint32_t count) { return static_cast<int32_t>(std::min<uint32_t>(count, INT32_MAX)); }
Precision precision_from(config::Run::Precision value);

inline bool has_first_weights(const config::Run& run) { return !run.init().empty() || is_onnx_file(run.model()); }

// Refuses what can be known to be wrong before the data is read.
void check_config(const config::Run& run);
std::string data_name(const config::Run& run);
DatasetOptions data_options(const config::Run& run, const Notify& notify, const Resizing& resizing = {});
Dataset load_data(const config::Run& run, const DatasetOptions& options);
config::Fit::Kind fit_of(const ImageFormat& format);
// With the config's mean and deviation, where it has them.
PixelStatistics with_given_statistics(PixelStatistics statistics, const config::Run& run);
// Decides from the data, unless the config does, and returns what it decided as a notice, if any.
std::string resolve_mirroring(config::Run& run, const Dataset& data);
// Sets the fields whose defaults depend on the data or on other fields.
void resolve_config(config::Run& run, const Dataset& data, int ranks = 1);
// Those of them that belong to the optimizer, once the model is set.
void resolve_optimizer(config::Run& run);
// Before those: the rates that such weights call for.
void resolve_fine_tuning(config::Run& run, const ModelCard& pretrained);

// "auto" and "cuda" become this rank's GPU.
Device device_of(const config::Run& run, const Group& group);

// For colour images of that size, with CIFAR-10's number of classes if they are small and else ImageNet's.
ModelCard usual_card(const std::string& model, Size2 image_size);

// These take a resolved config.
ModelCard card_for(const config::Run& run, const Dataset& data);
Precision precision_of(const config::Run& run);
TrainOptions train_options(const config::Run& run);
// A blank one is for weights that are about to be restored.
std::unique_ptr<Module> make_model(const config::Run& run, ModelCard card, Device device, bool blank = false);
// Its two parts.
std::unique_ptr<Module> new_model(const config::Run& run, ModelCard card, bool blank);
// Moves it, and applies the config's freezing and overrides.
void set_up_model(const config::Run& run, Module& model, Device device);
Optimizer make_optimizer(const config::Run& run, Module& model, int64_t total_steps);
// Undefined unless the config asks for them, and an image may have several classes. Others are balanced by drawing,
// since a weight does not help the batch norms of a batch that lacks a class.
Tensor class_weights_of(const config::Run& run, const Dataset& data, Device device);
// Smoothing and the weights count while `model` is training. Otherwise it is the plain log-loss.
LossFunction make_loss(const config::Run& run, const Module& model, const Tensor& class_weights = {});

}  // namespace mezzo
