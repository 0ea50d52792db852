// A GAN with the non-saturating loss and an R1 penalty (Mescheder, Geiger and Nowozin, 2018).

#pragma once

#include <mezzo/mezzo.h>

namespace gan {

using namespace mezzo;

inline Tensor upsampled(const Tensor& x) {
  const int64_t n = x.size(0), side = x.size(1), channels = x.size(3);
  return reshape(expand(reshape(x, {n, side, 1, side, 1, channels}), {n, side, 2, side, 2, channels}),
                 {n, 2 * side, 2 * side, channels});
}

struct Generator : Module {
  Tensor forward(const Tensor& noise) override {
    const Tensor small = relu(norm1(reshape(start(noise), {-1, 7, 7, 32})));
    return tanh(conv2(upsampled(relu(norm2(conv1(upsampled(small)))))));
  }

  Module& start = add("start", Linear(32, 7L * 7 * 32, {.bias = false}));
  Module& norm1 = add("norm1", BatchNorm(32));
  Module& conv1 = add("conv1", Conv2d(32, 16, 3, {.padding = 1, .bias = false}));
  Module& norm2 = add("norm2", BatchNorm(16));
  Module& conv2 = add("conv2", Conv2d(16, 1, 3, {.padding = 1}));
};

struct Critic : Module {
  Tensor forward(const Tensor& images) override {
    const Tensor features = silu(norm(conv2(leaky_relu(conv1(images), 0.2F))));
    return cast(head(reshape(features, {images.size(0), -1})), DType::kFloat32);
  }

  Module& conv1 = add("conv1", Conv2d(1, 16, 4, {.stride = 2, .padding = 1}));
  Module& conv2 = add("conv2", Conv2d(16, 32, 4, {.stride = 2, .padding = 1}));
  Module& norm = add("norm", GroupNorm(4, 32));
  Module& head = add("head", Linear(7L * 7 * 32, 1));
};

struct Gan {
  // Call it after the models' to(). The critic takes its step first.
  std::vector<StepPart> parts() {
    const AdamWOptions options{.lr = 2e-3F, .beta1 = 0.5F, .beta2 = 0.99F, .weight_decay = 0};
    return {{{AdamW(critic, options)}, [this](const Batch& batch) { return critic_loss(batch.images); }},
            {{AdamW(generator, options)},
             [this](const Batch& batch) { return mean(softplus(-critic(fakes(batch.size())))); }}};
  }

  Tensor fakes(int64_t count) { return generator(noise({count, 32}, generator.device())); }

  Tensor critic_loss(const Tensor& images) {
    const int64_t count = images.size(0);
    const Tensor real = require_grad(images.detach());
    const Tensor of_real = critic(real);
    const Tensor penalty = sum(pow(gradients(sum(of_real), {real})[0], 2)) / static_cast<float>(count);
    return mean(softplus(-of_real)) + mean(softplus(critic(fakes(count).detach()))) + penalty * 0.5F;
  }

  Generator generator;
  Critic critic;
  std::function<Tensor(const Shape&, Device)> noise = randn;
};

}  // namespace gan
