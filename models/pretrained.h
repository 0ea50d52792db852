#pragma once

#include "mezzo/models/registry.h"

namespace mezzo {

// The weights of a model in the registry, under its own names, wherever they come from.
struct PretrainedWeights {
  // A safetensors file; a folder with model.safetensors or its shards, as the Hugging Face Hub has them, or a run's; or
  // "hf:OWNER/NAME", which is downloaded once; or the ONNX file of an image classifier. Throws InvalidInput for weights
  // of a network that only looks like one of ours.
  static PretrainedWeights load(const std::string& source,
                                const std::function<void(const std::string&)>& on_notice = {});

  // Whether a model of that card can keep this head.
  bool has_head_for(const ModelCard& other) const;
  // Into a model built from that card. A head that does not fit stays the model's own; the stem is fitted to its
  // channels, and a ViT's positions to its size.
  void restore(Module& model, const ModelCard& other) const;

  Checkpoint weights;
  // With no classes for weights that have no head.
  ModelCard card;
  // Otherwise the card's is a guess: the file is another's, with no config.json beside it.
  bool states_preprocessing = true;
  bool is_of_transformers = false;
  // Its graph takes images of the card's size alone.
  bool has_fixed_size = false;
  bool has_folded_norms = false;
};

}  // namespace mezzo
