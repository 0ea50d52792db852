// Runs an ONNX file for imported.py and node_tests.py.   usage: imported MODEL.onnx INPUTS OUTPUTS [fp32|fp16]
// INPUTS has "input/0" and so on; to train, also "seed", the gradient of the first output.

#include <mezzo/mezzo.h>

#include <iostream>

using namespace mezzo;

namespace {

const std::map<std::string, DType> kTypes = {{"F32", DType::kFloat32},
                                             {"I32", DType::kInt32},
                                             {"I64", DType::kInt64},
                                             {"U8", DType::kUInt8},
                                             {"BOOL", DType::kBool}};

Tensor loaded(const StoredTensor& stored, Device device) {
  Tensor tensor = Tensor::empty(stored.shape, kTypes.at(stored.dtype), device);
  tensor.write_bytes(stored.bytes.data());
  return tensor;
}

StoredTensor stored_as(const Tensor& given) {
  const Tensor tensor = is_floating(given.dtype()) ? given.to(DType::kFloat32) : given;
  StoredTensor stored{std::ranges::find(kTypes, tensor.dtype(), &decltype(kTypes)::value_type::second)->first,
                      tensor.shape(), std::vector<uint8_t>(tensor.bytes())};
  tensor.read_bytes(stored.bytes.data());
  return stored;
}

// The losses before and after some captured steps towards a fixed output, and how many were skipped.
Tensor trained_in_fp16(OnnxModel& model, const std::vector<Tensor>& inputs, const Tensor& target) {
  constexpr int kUpdates = 4;
  model.to(model.device(), Precision::kFp16);
  AdamW optimizer(model, {.lr = 2e-5F, .loss_scale = LossScaleOptions{.initial = 64}});
  const Samples one{1, [](int64_t, int64_t) { return Sample{Tensor::zeros({1})}; }};
  SampleLoader loader(one, model.device(), {1});
  HealingStep step(model, optimizer, loader, [&](const Batch&) { return mse_loss(model.run(inputs)[0], target); });
  do step();
  while (step.finish().updates() < kUpdates);
  const StepStatus end = optimizer.status();
  return Tensor::from_values(
      {end.first_loss, end.loss, static_cast<float>(end.skipped_steps), static_cast<float>(model.promotions().size())},
      {4});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw InvalidInput("usage: imported MODEL.onnx INPUTS OUTPUTS [fp32|fp16]");
  const Device device = Device::best();
  OnnxModel model(argv[1], {.channels_first = false});
  model.to(device, Precision::kFp32);
  const std::map<std::string, StoredTensor> given = read_safetensors(argv[2]).tensors;
  std::vector<Tensor> inputs;
  while (given.contains("input/" + std::to_string(inputs.size())))
    inputs.push_back(loaded(given.at("input/" + std::to_string(inputs.size())), device));

  std::map<std::string, StoredTensor> results;
  model.eval();
  {
    const NoGrad no_grad;
    for (int i = 0; const Tensor& output : model.run(inputs))
      results["output/" + std::to_string(i++)] = stored_as(output);
  }
  if (argc > 4) {
    model.train();
    const Tensor seed = loaded(given.at("seed"), device);
    const Tensor output = model.run(inputs)[0];
    results["training"] = stored_as(output);
    backward(output, seed);
    Checkpoint gradients(model);
    for (const auto& [name, parameter] : model.parameters()) {
      gradients.set(name, grad(parameter));
      results["gradient/" + name] = gradients.tensors.at(name);
    }
    const Checkpoint state = model.state_dict();
    for (const auto& [name, tensor] : state.tensors) results["state/" + name] = tensor;
    if (argv[4] == std::string("fp16")) results["fp16"] = stored_as(trained_in_fp16(model, inputs, seed));
  }
  write_safetensors(argv[3], results, {});
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
