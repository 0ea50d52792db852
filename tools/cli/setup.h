#pragma once

#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/recipe.h"

namespace mezzo {

// A model, and the data that it trains on.
struct Setup {
  Dataset data;
  ModelCard card;
  std::unique_ptr<Module> model;
};

// Reads the data, resolves the config, and builds the model: from `continued`, else from the config's `init`, else
// anew.
Setup set_up(config::Run& run, const Checkpoint* continued, Console& console);

// The model of --checkpoint, in evaluation mode. It runs as it was trained, unless the flags say otherwise; another's
// weights run in FP32.
struct TrainedModel {
  explicit TrainedModel(const Request& request);

  config::Run run;
  std::optional<std::string> trained_on;  // the run's `data`, where the file says
  ModelCard card;
  std::unique_ptr<Module> model;
};

}  // namespace mezzo
