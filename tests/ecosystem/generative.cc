// Takes ten FP32 steps of each generative example, and writes what generative.py needs to take them again.
// usage: generative FOLDER

#include <iostream>

#include "examples/diffusion.h"
#include "examples/gan.h"
#include "examples/samples.h"

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc != 2) throw InvalidInput("usage: generative FOLDER");
  const std::filesystem::path folder = argv[1];
  const Device device = Device::best();
  gan::Gan models;
  diffusion::Denoiser denoiser;
  const std::map<std::string, Module*> all = {
      {"generator", &models.generator}, {"critic", &models.critic}, {"denoiser", &denoiser}};
  for (const auto& [name, model] : all) model->to(device, Precision::kFp32);
  const auto save = [&](const std::string& stage) {
    std::map<std::string, Checkpoint> parts;
    for (const auto& [name, model] : all) parts.emplace(name, Checkpoint(*model));
    Checkpoint(parts).save(folder / (stage + ".safetensors"));
  };
  save("start");

  Checkpoint inputs{Sequential()};
  const auto noted = [&](const Tensor& tensor) {
    inputs.set(std::to_string(inputs.tensors.size()), reshape(tensor, {tensor.size(0), -1}));
    return tensor;
  };
  models.noise = [&](const Shape& shape, Device where) { return noted(randn(shape, where)); };
  std::vector<StepPart> parts = models.parts();
  AdamW optimizer(denoiser, {.lr = 3e-3F});
  Loader loader = real_images(device, 32);
  for (int step = 0; step < 10; ++step) {
    const Batch batch{noted(loader.next().images)};
    for (StepPart& part : parts) {
      backward(part.optimizers, part.loss(batch));
      part.optimizers[0].step();
    }
    const Tensor levels = noted(randint(0, diffusion::kLevels, {32}, device));
    optimizer.backward(diffusion::loss_of(denoiser, batch.images, levels, noted(randn({32, 784}, device))));
    optimizer.step();
  }
  inputs.save(folder / "inputs.safetensors");
  save("end");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
