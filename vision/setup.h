#pragma once

#include "mezzo/vision/recipe.h"

namespace mezzo {

// A model, and the data that it trains on.
struct Setup {
  Dataset data;
  ModelCard card;
  std::unique_ptr<Module> model;
  std::string notice_of_mirroring;  // for when the run begins
};

// Reads the data, resolves the config, and builds the model, with the weights of the config's `init` if it has one.
// With `continued`, the model is made to fit that checkpoint, which the caller restores along with its optimizer.
Setup set_up(config::Run& run, const Checkpoint* continued, const Notify& notify, Wording wording, Device device,
             int ranks = 1);

}  // namespace mezzo
