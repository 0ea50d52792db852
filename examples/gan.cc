// Trains the GAN of gan.h on the embedded sample, and draws what it makes.   usage: gan [PICTURE.pgm]

#include "examples/gan.h"

#include <iostream>

#include "examples/samples.h"

using namespace mezzo;

int main(int argc, char** argv) try {
  const Device device = Device::best();
  gan::Gan models;
  models.generator.to(device, Precision::kFp16);
  models.critic.to(device, Precision::kFp16);
  Loader loader = real_images(device, 32);

  HealingStep step(models.parts(), loader, [](const Healing& healing) { std::cout << healing.message() << '\n'; });
  for (int i = 0; i < 800; ++i) step();
  step.finish();

  models.generator.eval();
  const NoGrad no_grad;
  const Tensor images = models.fakes(1024);
  write_picture(images, argc > 1 ? argv[1] : "gan.pgm");
  const float distance = distance_from_real(images);
  std::cout << "distance from the real images: " << distance << '\n';
  return distance < 0.25F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
