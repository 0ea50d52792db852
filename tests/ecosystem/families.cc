// For families.py: reads "inputs" and "labels" from a safetensors file, and adds a model's FP32 "logits" and each
// parameter's gradient to it.

#include <mezzo/models.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc != 4) throw InvalidInput("usage: families MODEL WEIGHTS FILE");
  const ModelEntry& entry = model_entry(argv[1]);
  const bool of_tokens = entry.context > 0;
  const auto model = entry.build({.classes = std::vector<std::string>(1000), .format = {224, 224, 3}});
  const Device device = Device::best();
  model->to(device, Precision::kFp32);
  const Checkpoint weights = Checkpoint::load(argv[2]);
  (of_tokens ? Gpt2::from_transformers(weights) : weights).restore(*model);
  Checkpoint file = Checkpoint::load(argv[3]);
  const Tensor logits = (*model)(file.get("inputs").to(of_tokens ? DType::kInt32 : DType::kFloat32).to(device));
  file.set("logits", logits);
  backward(next_token_loss(logits, file.get("labels").to(DType::kInt32).to(device)));
  for (const auto& [name, parameter] : model->parameters()) file.set(name, grad(parameter));
  file.save(argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
