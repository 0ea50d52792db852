#pragma once

#include "mezzo/models.h"

namespace mezzo {

inline LlamaOptions tiny_llama(LlamaOptions::Family family = LlamaOptions::Family::kLlama) {
  return {family, 50, 80, 16, 2, 4, 2, 8, 24, family != LlamaOptions::Family::kQwen3};
}

// The usual first weights are so small that attention would hardly matter.
inline void enlarge_weights(const Module& model, float deviation = 0.3F) {
  for (const auto& [name, parameter] : model.parameters()) {
    if (!name.ends_with("norm.weight")) parameter.copy_from(random_normal(parameter.shape(), deviation));
  }
}

inline Tensor token_rows(int64_t rows, int64_t length, Device device, int64_t first = 0) {
  std::vector<int64_t> ids(rows * length);
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = (first + i) * (first + i + 3) / 2 % 50;
  return Tensor::from_integers(ids, {rows, length}, DType::kInt32, device);
}

}  // namespace mezzo
