#pragma once

#include "mezzo/framework/run/model_card.h"

namespace mezzo {

// A network that configs and checkpoints can name.
struct ModelEntry {
  struct Benchmark {
    int64_t image_size = 224;
    int64_t batch_size = 256;
  };

  std::string name;
  // For the card's classes and image format.
  std::function<std::unique_ptr<Module>(const ModelCard&)> build;
  int64_t image_size = 224;  // that it was designed for
  // The layer that is made anew for other classes, and the filter that is adapted to other channels; empty for none.
  std::string head;
  std::string stem;
  // The card of another's weights under their own names, with the preprocessing that they expect; nothing if they are
  // not this network's.
  std::function<std::optional<ModelCard>(const Checkpoint&)> recognize;
  // The bytes of an ONNX file.
  std::function<std::string(Module&, const ModelCard&)> to_onnx;
  Benchmark benchmark;
  // A run that names no optimizer gets AdamW in place of SGD.
  bool wants_adamw = false;
  // For a language model, which takes int32 ids [batch, length] in place of images.
  int64_t vocabulary = 0;
  int64_t context = 0;
  // With 1,000 classes, for a model so large that building it to count them would be slow; else 0.
  int64_t parameters = 0;
};

// Throws InvalidInput if the name is taken, or `build` is missing.
void register_model(ModelEntry entry);
std::vector<std::string> model_names();
// Throws InvalidInput if there is none.
const ModelEntry& model_entry(std::string_view name);

// For a run that names none. `briefly` asks for one that learns in seconds on a CPU.
std::string default_model(bool small_images, bool briefly = false);

// The checkpoint's own card, or else that of the network which recognises its weights.
ModelCard card_of(const Checkpoint& checkpoint);

}  // namespace mezzo
