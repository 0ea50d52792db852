// Networks as users write them, with the public API alone. Their twins are in torch_user_networks.py.

#pragma once

#include <cmath>

#include "mezzo/mezzo.h"

namespace mezzo::benchmark {

// With int32 targets the loss is cross-entropy, and otherwise the mean squared error.
struct Workload {
  std::shared_ptr<Module> model;
  Tensor inputs;
  Tensor targets;
};

struct Setting {
  Tensor noise(const Shape& shape) const { return random_normal(shape).to(device); }
  Tensor ids(const Shape& shape, int64_t kinds) const {
    const std::vector<float> draws = random_uniform(shape, 0, static_cast<float>(kinds) - 0.01F).values();
    return Tensor::from_labels({draws.begin(), draws.end()}, device).view(shape);
  }
  Workload classifier(Sequential net) const {
    return {std::make_shared<Sequential>(std::move(net)), noise({batch, 224, 224, 3}), ids({batch}, 1000)};
  }

  int64_t batch;
  Device device;
  DType half;
};

inline Tensor split_heads(const Tensor& x, int64_t width) {
  return transpose(reshape(x, {x.size(0), x.size(1), -1, width}), 1, 2);
}
inline Tensor join_heads(const Tensor& x) { return reshape(transpose(x, 1, 2), {x.size(0), x.size(2), -1}); }

inline Tensor upsampled(const Tensor& x) {
  const int64_t n = x.size(0), side = x.size(1), c = x.size(3);
  return reshape(expand(reshape(x, {n, side, 1, side, 1, c}), {n, side, 2, side, 2, c}), {n, 2 * side, 2 * side, c});
}

struct LlamaSize {
  int64_t width, depth, shared_heads, hidden, vocabulary, length;
  int64_t rank = 0;  // of LoRA's matrices, which are then all that trains
};
Workload llama(const Setting& setting, const LlamaSize& size);
Workload bert(const Setting& setting);
Workload unet(const Setting& setting);
Workload densenet(const Setting& setting);
Workload swin(const Setting& setting);
Workload mixer(const Setting& setting);
Workload dit(const Setting& setting);
Workload by_hand(const Setting& setting);
Workload autoencoder(const Setting& setting);
Workload inception(const Setting& setting);
// GPT-2 or a ViT, with a gain on each branch. For images, `length` is their side.
Workload transformer(const Setting& setting, bool of_images, int64_t width, int64_t depth, int64_t length);

Workload workload_of(const std::string& name, const Setting& setting);

}  // namespace mezzo::benchmark
