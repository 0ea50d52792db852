// A diffusion model that learns to find the image in a mix of it and noise.

#pragma once

#include <mezzo/mezzo.h>

#include <numbers>

namespace diffusion {

using namespace mezzo;

inline constexpr int32_t kLevels = 32;

struct Denoiser : Module {
  // `levels` is int32, one for each row.
  Tensor operator()(const Tensor& noisy, const Tensor& levels) {
    return call([&] {
      const Tensor level = embed(levels);
      const Tensor hidden = start(noisy) + level;
      return end(hidden + block(hidden + level));
    });
  }

  Tensor forward(const Tensor&) override { throw InvalidInput("the denoiser needs the levels of noise too"); }

  Module& embed = add("embed", Embedding(kLevels, 256));
  Module& start = add("start", Linear(784, 256));
  Module& block = add("block", Sequential(LayerNorm(256), Linear(256, 512), Lambda(silu), Linear(512, 256)));
  Module& end = add("end", Sequential(LayerNorm(256), Lambda(silu), Linear(256, 784), Lambda(mezzo::tanh)));
};

// The image's share is its cosine, and the noise's its sine.
inline Tensor angle_of(const Tensor& levels) {
  return reshape((levels.to(DType::kFloat32) + 1) * (std::numbers::pi_v<float> / 2 / kLevels), {-1, 1});
}

inline Tensor loss_of(Denoiser& model, const Tensor& images, const Tensor& levels, const Tensor& noise) {
  const Tensor clean = reshape(images, {-1, 784});
  const Tensor angle = angle_of(levels);
  return mse_loss(model(clean * cos(angle) + noise * sin(angle), levels), clean);
}

// Each guess gets fresh noise of the next level.
inline Tensor samples_of(Denoiser& model, int64_t count) {
  const NoGrad no_grad;
  Tensor guess = Tensor::zeros({count, 784}, DType::kFloat32, model.device());
  for (int32_t level = kLevels - 1; level >= 8; --level) {
    const Tensor levels = Tensor::from_labels(std::vector(count, level), model.device());
    guess = model(guess * cos(angle_of(levels)) + randn(guess.shape(), model.device()) * sin(angle_of(levels)), levels);
  }
  return reshape(guess, {count, 28, 28, 1});
}

}  // namespace diffusion
