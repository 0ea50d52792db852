#pragma once

#include "mezzo/framework/data/loader.h"
#include "mezzo/framework/io/checkpoint.h"

namespace mezzo {

// All that using an image classifier's weights takes.
struct ModelCard {
  std::string model;  // its name in the registry, or its ONNX file's
  // It keeps the full resolution in its first layers, as suits images up to about 64 pixels wide.
  bool small_images = false;
  std::vector<std::string> classes;
  ImageFormat format;
  PixelStatistics statistics;
  // Each class has a probability of its own, by the sigmoid.
  bool multi_label = false;
  // What tells this network from others of its name, such as "patch_size".
  std::map<std::string, double> options;
  // False if it was trained to tell an image from its mirror image.
  bool mirrors = true;
  // The images that it has met, for DatasetOptions; null where that is not known.
  std::shared_ptr<const DataRecord> record;
  // Of a network that came as an ONNX file: that file without its weights, packed as text.
  std::shared_ptr<const std::string> graph;

  double option(const std::string& name, double otherwise) const {
    return options.contains(name) ? options.at(name) : otherwise;
  }
  // Every step from a file to the model's input, as a sentence.
  std::string preprocessing() const;
  std::string json() const;
  // json(), the record and the graph, under their keys.
  std::map<std::string, std::string> metadata() const;
  void attach_to(Checkpoint& checkpoint) const;
  // Nothing if the checkpoint has none.
  static std::optional<ModelCard> stored_in(const Checkpoint& checkpoint);

  static constexpr const char* kKey = "mezzo.model";
  static constexpr const char* kGraphKey = "mezzo.graph";
};

}  // namespace mezzo
