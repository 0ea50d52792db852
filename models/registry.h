#pragma once

#include "mezzo/framework/run/model_card.h"

namespace mezzo {

struct PretrainedWeights;

// How PyTorch builds the network that loads an export with strict=True.
struct Counterpart {
  std::string python;                    // statements that define `model`, given timm and torch; empty if there is none
  std::vector<std::string> differences;  // from the network of that name
};

// A network that configs and checkpoints can name.
struct ModelEntry {
  struct Benchmark {
    int64_t image_size = 224;
    int64_t batch_size = 256;
  };

  std::string name;
  // For the card's classes, image format and options. The option "drop_path" is the last block's probability.
  std::function<std::unique_ptr<Module>(const ModelCard&)> build;
  int64_t image_size = 224;  // that it was designed for
  // The layer that is made anew for other classes, and the filter that is adapted to other channels; empty for none.
  std::string head;
  std::string stem;
  // The card of weights under its own names, with the preprocessing that is usual for them; nothing if they are not
  // this network's. Weights with no head have no classes.
  std::function<std::optional<ModelCard>(const Checkpoint&)> recognize;
  // timm's architectures that compute what it does. Others may have weights of the same names and shapes.
  std::vector<std::string> published_as;
  // Fits weights that depend on the image's size to a card.
  std::function<void(PretrainedWeights&, const ModelCard&)> adapt;
  std::function<Counterpart(const ModelCard&)> counterpart;
  Benchmark benchmark;
  // A run that names no optimizer gets AdamW in place of SGD.
  bool wants_adamw = false;
  // AdamW's rate for pretrained weights of that card, where the usual one would undo them.
  std::function<float(const ModelCard&)> fine_tuning_lr;
  // For a language model, which takes int32 ids [batch, length] in place of images.
  int64_t vocabulary = 0;
  int64_t context = 0;
  // With 1,000 classes, for a model so large that building it to count them would be slow; else 0.
  int64_t parameters = 0;
  // For first weights that depend on the data. A run from scratch calls it with some normalised training images.
  std::function<void(Module&, const Tensor& images)> start_from_images;
};

// Throws InvalidInput if the name is taken, or `build` is missing.
void register_model(ModelEntry entry);
std::vector<std::string> model_names();
// Throws InvalidInput if there is none. All ONNX files share one, which builds the card's graph.
const ModelEntry& model_entry(std::string_view name);
inline bool is_onnx_file(std::string_view name) { return name.ends_with(".onnx"); }
// The layer that gives the logits, in a model of that name; empty if it names none.
std::string head_of(const Module& model, std::string_view name);

// Quicker than the entry's own `build`, for a model whose weights are about to be restored or counted.
std::unique_ptr<Module> build_blank(const ModelCard& card);

// For a run that names none. `briefly` asks for one that learns in seconds on a CPU.
std::string default_model(bool small_images, bool briefly = false);

// The checkpoint's own card, or else that of the network which recognises its weights.
ModelCard card_of(const Checkpoint& checkpoint);

}  // namespace mezzo
