#pragma once

#include <cmath>

#include "mezzo/framework/tensor/random.h"

namespace mezzo {

// As PyTorch's layers start.
inline Tensor uniform_for(const Shape& shape, int64_t fan_in) {
  const float bound = 1 / std::sqrt(static_cast<float>(fan_in));
  return random_uniform(shape, -bound, bound);
}

// As transformers and ConvNeXts start.
template <class Layer>
Layer with_normal_weights(Layer layer, float deviation = 0.02F) {
  layer.weight.copy_from(random_normal(layer.weight.shape(), deviation));
  if constexpr (requires { layer.bias; }) {
    if (layer.bias.defined()) layer.bias.fill(0);
  }
  return layer;
}

}  // namespace mezzo
