#pragma once

#include <cmath>
#include <map>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {

// Layers with fresh parameters, whose gradients it collects.
struct Parts {
  Tensor keep(const Tensor& initial) {
    const auto move = moves.find(leaves.size());
    return leaves.emplace_back(
        require_grad(move != moves.end() ? initial.to(device) + move->second : initial.to(device)));
  }
  Tensor leaf(const Shape& shape, float deviation = 1) { return keep(random_normal(shape, deviation)); }

  Tensor linear(const Tensor& x, int64_t out) {
    const Tensor weight = leaf({out, x.size(-1)}, 1 / std::sqrt(static_cast<float>(x.size(-1))));
    return mezzo::linear(x, weight, leaf({out}, 0.3F));
  }
  Tensor conv(const Tensor& x, int64_t filter = 3) {
    const int64_t channels = x.size(-1);
    const float deviation = 1 / std::sqrt(static_cast<float>(filter * filter * channels));
    return conv2d(x, leaf({channels, filter, filter, channels}, deviation), {.padding = filter / 2});
  }
  Tensor depthwise(const Tensor& x, int64_t filter, int64_t stride) {
    const Tensor weight = leaf({x.size(-1), filter, filter, 1}, 1 / static_cast<float>(filter));
    return conv2d(x, weight, {.stride = stride, .padding = filter / 2, .groups = x.size(-1)});
  }
  Tensor batch_norm(const Tensor& x, const BatchNormOptions& options = {}) {
    const Tensor weight = leaf({x.size(-1)});
    return mezzo::batch_norm(x, weight, leaf({x.size(-1)}, 0.3F), options);
  }
  Tensor layer_norm(const Tensor& x) {
    const Tensor weight = leaf({x.size(-1)});
    return mezzo::layer_norm(x, weight, leaf({x.size(-1)}));
  }
  Tensor mlp(const Tensor& x, Tensor (*activation)(const Tensor&)) {
    return linear(activation(linear(layer_norm(x), 2 * x.size(-1))), x.size(-1));
  }
  Tensor squeeze_and_excite(const Tensor& x) {
    return x * sigmoid(conv(reshape(global_avg_pool(x), {x.size(0), 1, 1, x.size(3)}), 1));
  }

  std::vector<std::vector<float>> gradients() const {
    std::vector<std::vector<float>> all;
    for (const Tensor& tensor : leaves) all.push_back(grad(tensor).values());
    return all;
  }

  Device device;
  Tensors leaves;
  std::map<size_t, Tensor> moves;  // what is added to some of them, for finite differences
};

using Expression = std::function<Tensor(Parts&, const Tensor&)>;

}  // namespace mezzo
