// A network of your own with kill-safe checkpoints and TensorBoard. Stop it, and run it again: it goes on.
// usage: own_run FOLDER

#include <mezzo/mezzo.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  const Dataset data = sample_dataset();
  Sequential model(Conv2d(1, 16, 5, {.stride = 2}), GroupNorm(4, 16), Lambda(hard_swish),
                   Lambda([](const Tensor& x) { return reshape(x, {x.size(0), -1}); }), Linear(12L * 12 * 16, 10));
  model.to(Device::best());
  Optimizer optimizer(model, {{.rule = adamw_rule(), .weight_decay = 0.05F, .no_decay = is_norm_or_bias}});
  const LossFunction loss = [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); };
  TrainingRun run({.folder = argc > 1 ? argv[1] : "runs/own"});
  std::cout << "top-1 " << run.train(model, optimizer, data, loss, {.epochs = 3}).validation.top1 << "%\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
