#pragma once

#include "mezzo/mezzo.h"

namespace mezzo {

// All that using a ResNet's weights takes.
struct ModelCard {
  std::string model;
  bool small_stem = false;
  std::vector<std::string> classes;
  ImageFormat format;
  PixelStatistics statistics;
};

inline constexpr const char* kCardKey = "mezzo.model";

// The network is recognised by its weights. Another's file gets numbered classes and ImageNet's preprocessing.
ModelCard card_of(const Checkpoint& checkpoint);
std::string card_json(const ModelCard& card);
inline void attach(const ModelCard& card, Checkpoint& checkpoint) { checkpoint.metadata[kCardKey] = card_json(card); }

}  // namespace mezzo
