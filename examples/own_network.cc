// A network that is not in models/, written from the public layers and trained by a hand-written loop. It runs with
// fusion and without, to show that plain `relu(norm(conv(x)) + x)` gets the kernels that the ResNets get.

#include <mezzo/mezzo.h>

#include <chrono>
#include <iostream>

using namespace mezzo;

namespace {

// A wide filter between two pointwise ones, around a shortcut.
class Hourglass : public Module {
 public:
  explicit Hourglass(int64_t width)
      : squeeze_(add("squeeze", Sequential(Conv2d(width, width / 2, 1, {.bias = false}), BatchNorm(width / 2)))),
        mix_(add("mix",
                 Sequential(Conv2d(width / 2, width / 2, 5, {.padding = 2, .bias = false}), BatchNorm(width / 2)))),
        expand_(add("expand", Sequential(Conv2d(width / 2, width, 1, {.bias = false}), BatchNorm(width)))) {}

 private:
  Tensor forward(const Tensor& x) override { return relu(x + expand_(relu(mix_(relu(squeeze_(x)))))); }

  Module& squeeze_;
  Module& mix_;
  Module& expand_;
};

void run(const Dataset& data, Device device, bool fuse) {
  const ExecutionScope execution({.fuse = fuse});
  const int64_t width = device.is_cuda() ? 64 : 16;
  const int64_t steps = device.is_cuda() ? 1000 : 150;
  manual_seed(0);
  Sequential model(Conv2d(1, width, 3, {.padding = 1, .bias = false}), BatchNorm(width), Lambda(relu), Hourglass(width),
                   Lambda([](const Tensor& x) { return max_pool2d(x); }), Hourglass(width), Hourglass(width),
                   Lambda(global_avg_pool), Linear(width, 10));
  model.to(device, Precision::kFp16);
  AdamW optimizer(model, {.lr = 0.02F, .schedule = {Decay::kCosine, steps / 10, steps}});
  Loader loader(data.train, device, {.batch_size = 4 * width});

  CapturedStep step(device, [&] {
    const Batch batch = loader.next();
    optimizer.backward(cross_entropy(model(batch.images), batch.labels));
    optimizer.step();
  });
  step();  // chooses kernels
  step();  // records the graph
  synchronize(device);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t i = 2; i < steps; ++i) step();
  synchronize(device);
  const std::chrono::duration<double, std::milli> each = (std::chrono::steady_clock::now() - start) / (steps - 2);

  Loader held_out(data.validation, device, {.shuffle = false, .statistics = measure_pixels(data.train)});
  const Evaluation result = evaluate(
      model, held_out, [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); });
  std::cout << (fuse ? "fused:   " : "unfused: ") << each.count() << " ms a step, top-1 " << result.top1 << "%\n";
}

}  // namespace

int main() try {
  const Dataset data = sample_dataset();
  for (const bool fuse : {true, false}) run(data, Device::best(), fuse);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
