#pragma once

#include <memory>

#include "mezzo/framework/train/trainer.h"
#include "mezzo/models/registry.h"
#include "mezzo/vision/run_config.pb.h"

namespace mezzo {

// Turns a run's config into the library's objects.

using Notify = std::function<void(const std::string&)>;

// Images up to this wide get the small stem.
inline constexpr int64_t kSmallImageSize = 64;

constexpr std::string_view name_of_init(Wording wording) {
  return wording == Wording::kCommandLine ? "--init" : "the config's init";
}

// Refuses what can be known to be wrong before the data is read.
void check_config(const config::Run& run);
std::string data_name(const config::Run& run);
DatasetOptions data_options(const config::Run& run, const Notify& notify);
Dataset load_data(const config::Run& run, const Notify& notify);
// Sets the fields whose defaults depend on the data or on other fields.
void resolve_config(config::Run& run, const Dataset& data, int ranks = 1);
// Those of them that belong to the optimizer, once the model is set.
void resolve_optimizer(config::Run& run);

// "auto" and "cuda" become this rank's GPU.
Device device_of(const config::Run& run, const Group& group);

// For colour images of that size, with CIFAR-10's number of classes if they are small and else ImageNet's.
ModelCard usual_card(const std::string& model, int64_t image_size);

// These take a resolved config.
ModelCard card_for(const config::Run& run, const Dataset& data);
Precision precision_of(const config::Run& run);
TrainOptions train_options(const config::Run& run);
std::unique_ptr<Module> make_model(const config::Run& run, const ModelCard& card, Device device);
Optimizer make_optimizer(const config::Run& run, Module& model, int64_t total_steps);
LossFunction make_loss(const config::Run& run);

}  // namespace mezzo
