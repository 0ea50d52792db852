// For check.py: reads "images" from a safetensors file, and adds a ResNet's FP32 "logits" to it.

#include <mezzo/mezzo.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc != 4) throw InvalidInput("usage: logits MODEL WEIGHTS FILE");
  ResNet model(argv[1]);
  model.to(Device::best(), Precision::kFp32);
  Checkpoint::load(argv[2]).restore(model);
  model.eval();
  Checkpoint file = Checkpoint::load(argv[3]);
  file.set("logits", model(file.get("images").to(model.device())));
  file.save(argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
