// Trains the model of diffusion.h on the embedded sample, and draws what it makes.   usage: diffusion [PICTURE.pgm]

#include "examples/diffusion.h"

#include <iostream>

#include "examples/samples.h"

using namespace mezzo;

int main(int argc, char** argv) try {
  constexpr int kSteps = 1500;
  const Device device = Device::best();
  diffusion::Denoiser model;
  model.to(device, Precision::kFp16);
  AdamW optimizer(model, {.lr = 3e-3F, .schedule = {Decay::kCosine, 50, kSteps}});
  Loader loader = real_images(device, 64);

  HealingStep step(model, optimizer, loader, [&](const Batch& batch) {
    const Tensor levels = randint(0, diffusion::kLevels, {batch.size()}, device);
    return diffusion::loss_of(model, batch.images, levels, randn({batch.size(), 784}, device));
  });
  for (int i = 0; i < kSteps; ++i) step();
  step.finish();

  const Tensor images = diffusion::samples_of(model, 1024);
  write_picture(images, argc > 1 ? argv[1] : "diffusion.pgm");
  const float distance = distance_from_real(images);
  std::cout << "distance from the real images: " << distance << '\n';
  return distance < 0.25F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
