// Ten steps of ResNet-8 against what record_pytorch.py recorded.

#include <zlib.h>

#include <map>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(AgainstPyTorch);

Tensor noise(const std::string& name, const Shape& shape) {
  uint32_t state = crc32_z(0, reinterpret_cast<const Bytef*>(name.data()), name.size());
  std::vector<float> values(Tensor::empty(shape).numel());
  for (float& value : values) {
    state = state * 1664525 + 1013904223;
    value = static_cast<float>(state >> 8) * 0x1p-23F - 1;
  }
  return Tensor::from_values(values, shape);
}

struct Trace {
  std::function<Optimizer(Module&)> make_optimizer;
  std::string name;
};

void check(const Trace& trace, Device device, Precision precision, double tolerance) {
  SCOPED_TRACE(name_of(precision));
  const Checkpoint recorded = Checkpoint::load("tests/models/pytorch_trace.safetensors");
  const std::vector<float> losses = recorded.get(trace.name + "/losses").values();
  ResNet model("resnet8", {.classes = 10});
  model.to(device, precision);
  for (const auto& [name, weight] : model.parameters()) {
    weight.copy_from(noise(name, weight.shape()) / 8 + (weight.rank() == 1 && name.ends_with("weight") ? 1.0F : 0.0F));
  }
  std::map<std::string, std::pair<Tensor, Tensor>> now_and_start;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) now_and_start[name] = {tensor, tensor.clone()};
  }

  Optimizer optimizer = trace.make_optimizer(model);
  const Tensor images = Tensor::empty({16, 12, 12, 3}, DType::kFloat32, device);
  const Tensor labels = Tensor::from_labels({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 1, 2, 3, 4, 5}, device);
  CapturedStep step(device, [&] {
    optimizer.backward(cross_entropy(model(images), labels, {.label_smoothing = 0.1F}));
    optimizer.step();
  });
  for (size_t i = 0; i < losses.size(); ++i) {
    images.copy_from(noise("batch" + std::to_string(i % 2), images.shape()));
    step();
    EXPECT_NEAR(optimizer.status().loss, losses[i], tolerance) << "step " << i + 1;
  }
  EXPECT_EQ(optimizer.status().skipped_steps, 0);
  // Roundings flip ReLUs, so a lower precision is held to twice the error that PyTorch has in it. TF32 has FP16's bits.
  const std::string peer = precision == Precision::kBf16 ? "/error_in_bf16" : "/error_in_fp16";
  const double limit = precision == Precision::kFp32 ? 0.01 : 2 * recorded.get(trace.name + peer).item();
  for (const auto& [name, tensors] : now_and_start) {
    EXPECT_TRUE(is_close_overall((tensors.first - tensors.second).values(),
                                 recorded.get(trace.name + "/" + name).values(), limit))
        << name;
  }
}

void check(const Trace& trace, Device device) {
  check(trace, device, Precision::kFp32, 1e-3);
  for (const Precision precision : supported(device, {Precision::kTf32, Precision::kFp16}))
    check(trace, device, precision, 1e-2);
  if (supports(device, Precision::kBf16)) check(trace, device, Precision::kBf16, 3e-2);
}

TEST_P(AgainstPyTorch, Sgd) {
  check({[](Module& model) { return Sgd(model, {0.002F, 0.9F, true, 5e-4F}); }, "sgd"}, device);
}

TEST_P(AgainstPyTorch, AdamWWithClipping) {
  check({[](Module& model) { return AdamW(model, {.epsilon = 1e-4F, .clip_norm = 0.25F}); }, "adamw"}, device);
}

}  // namespace

}  // namespace mezzo
