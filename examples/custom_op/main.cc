// An op of your own, with its own backward and CUDA kernel. It follows the precision policy, is captured with the rest
// of the step, skips a step in which it overflows, and is named by blame.

#include <iostream>
#include <span>

#include "mish.h"

using namespace mezzo;

namespace {

Tensor run_mish(const Tensor& x, const Tensor& dy) {
  Tensor out = empty_like(x);
  run_kernels(x.device(), [&]([[maybe_unused]] CUstream_st* stream) {
#if WITH_CUDA
    if (x.device().is_cuda()) return launch_mish(x, dy, out, stream);
#endif
    const Tensor wide = x.to(DType::kFloat32).clone();
    const Tensor factors = dy.defined() ? dy.to(DType::kFloat32) : dy;
    const float* factor = factors.defined() ? factors.data<float>() : nullptr;
    for (float& value : std::span(wide.data<float>(), wide.numel()))
      value = factor == nullptr ? mish_of(value) : *factor++ * slope_of_mish(value);
    out = wide.to(x.dtype());
  });
  return out;
}

Op mish_op() { return define_op("mish", TypeRule::kWidest, TypeRule::kWidest); }

Tensor mish(const Tensor& input) {
  const Tensor x = cast(input, types_for(mish_op(), {input}).input);
  return watch_overflow(record("mish", run_mish(x, {}), {x},
                               [x](Gradients& gradients) { gradients.set(0, run_mish(x, gradients.of_output())); }));
}

bool expect(bool holds, const std::string& claim) {
  std::cout << (holds ? "ok: " : "FAILED: ") << claim << '\n';
  return holds;
}

}  // namespace

int main() try {
  const Dataset data = sample_dataset();
  const Device device = Device::best();
  Sequential model(Lambda([](const Tensor& x) { return reshape(x, {x.size(0), -1}); }), Linear(784, 64), Lambda(mish),
                   Linear(64, 10));
  model.to(device, Precision::kFp16);
  const LossFunction loss = [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); };
  const Batch batch = Loader(data.train, device).next();
  bool good = true;
  for (const auto& [parameter, error] : gradient_errors(model, [&] { return loss(model(batch.images), batch.labels); }))
    good &= expect(error < 0.05, parameter + "'s gradient agrees with finite differences");

  AdamW optimizer(model);
  const double top1 = train(model, optimizer, data, loss, {.epochs = 3, .augment = false}).validation.top1;
  good &= expect(top1 > 70, "the captured step learns, to top-1 " + std::to_string(top1));

  Module& layer = model.layer("2");
  const Tensor large = Tensor::full({1, 64}, 1e5F, DType::kFloat32, device);
  layer.set_precision(mish_op(), Precision::kBf16);
  good &= expect(layer(large).dtype() == DType::kBFloat16, "it follows an override");
  layer.set_precision(mish_op(), Precision::kFp16);
  // Its slope passes 1 here, so a gradient just inside FP16's range leaves it.
  const Tensor start = require_grad(Tensor::full({1, 64}, 1.2F, DType::kFloat16, device));
  const auto blame = find_blame(model, [&] { return sum(layer(start)); }, 65'000);
  good &= expect(blame && blame->op == "mish", "blame names it: " + (blame ? blame->message() : ""));
  return good ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
