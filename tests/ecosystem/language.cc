// For language.py. FILE has "ids", "targets" and perhaps "positions", and gets the FP32 "logits", the "loss", each
// gradient, and a greedy "sample". OUT gets the model and, with adapters, those too.

#include <mezzo/models.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc != 4 && argc != 5) throw InvalidInput("usage: language MODEL FILE OUT [ADAPTER]");
  const std::filesystem::path out = argv[3];
  Llama model = Llama::load(argv[1]);
  if (argc == 5) load_lora(model, argv[4]);
  const Device device = Device::best();
  model.to(device, Precision::kFp32);
  Checkpoint file = Checkpoint::load(argv[2]);
  const auto input = [&](const char* name) {
    return file.tensors.contains(name) ? file.get(name).to(DType::kInt32).to(device) : Tensor();
  };
  const Tensor ids = input("ids");
  file.set("logits", model(ids, input("positions")));
  const Tensor loss = model.loss(ids, input("targets"), input("positions"));
  backward(loss);
  file.set("loss", loss);
  for (const auto& [name, parameter] : model.parameters()) {
    if (requires_grad(parameter)) file.set(name, grad(parameter));
  }
  const std::vector<int64_t> prompt = select(ids, 0, 0).integers();
  file.set("sample",
           Tensor::from_labels(model.generate({prompt.begin(), prompt.end()}, {.max_tokens = 12, .temperature = 0})));
  file.save(argv[2]);
  model.save(out / "model");
  if (argc == 5) save_lora(model, out / "adapter");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
