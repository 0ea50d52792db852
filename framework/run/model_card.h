#pragma once

#include "mezzo/framework/data/loader.h"
#include "mezzo/framework/io/checkpoint.h"

namespace mezzo {

// All that using an image classifier's weights takes.
struct ModelCard {
  std::string model;  // its name in the registry
  // It keeps the full resolution in its first layers, as suits images up to about 64 pixels wide.
  bool small_images = false;
  std::vector<std::string> classes;
  ImageFormat format;
  PixelStatistics statistics;

  std::string json() const;
  void attach_to(Checkpoint& checkpoint) const { checkpoint.metadata[kKey] = json(); }
  // Nothing if the checkpoint has none.
  static std::optional<ModelCard> stored_in(const Checkpoint& checkpoint);

  static constexpr const char* kKey = "mezzo.model";
};

}  // namespace mezzo
