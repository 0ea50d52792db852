// A diffusion U-Net at 64 pixels.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct UnetBlock : Module {
  UnetBlock(int64_t inputs, int64_t outputs, Tensor times) : in(inputs), out(outputs), time(std::move(times)) {}
  Tensor forward(const Tensor& x) override {
    return skip(x) + second(first(x) + reshape(shift(silu(time)), {-1, 1, 1, out}));
  }
  int64_t in, out;
  Tensor time;
  Module& first = add("first", Sequential(GroupNorm(32, in), Lambda(silu), Conv2d(in, out, 3, {.padding = 1})));
  Module& second = add("second", Sequential(GroupNorm(32, out), Lambda(silu), Conv2d(out, out, 3, {.padding = 1})));
  Module& shift = add("shift", Linear(512, out));
  Module& skip = add("skip", in == out ? Sequential() : Sequential(Conv2d(in, out, 1)));
};

struct Unet : Module {
  Unet(int64_t batch, Device device) {
    const Tensor time = random_normal({batch, 512}).to(device);
    auto next = [n = 0]() mutable { return std::to_string(n++); };
    int64_t in = 128;
    for (const int64_t out : {128, 256, 256}) {
      down.push_back(&add(next(), Sequential(UnetBlock(in, out, time), UnetBlock(out, out, time))));
      shrink.push_back(&add(next(), Conv2d(out, out, 3, {.stride = 2, .padding = 1})));
      in = out;
    }
    for (const int64_t out : {256, 256, 128}) {
      up.push_back(&add(next(), Sequential(UnetBlock(in + out, out, time), UnetBlock(out, out, time))));
      in = out;
    }
  }
  Tensor forward(const Tensor& images) override {
    Tensor x = stem(images);
    std::vector<Tensor> kept;
    for (int i = 0; i < 3; ++i) x = (*shrink[i])(kept.emplace_back((*down[i])(x)));
    for (int i = 0; i < 3; ++i) x = (*up[i])(concatenate({upsampled(x), kept[2 - i]}, 3));
    return head(x);
  }
  Module& stem = add("stem", Conv2d(3, 128, 3, {.padding = 1}));
  Module& head = add("head", Sequential(GroupNorm(32, 128), Lambda(silu), Conv2d(128, 3, 3, {.padding = 1})));
  std::vector<Module*> down, shrink, up;
};

}  // namespace

Workload unet(const Setting& setting) {
  const Shape images = {setting.batch, 64, 64, 3};
  return {std::make_shared<Unet>(setting.batch, setting.device), setting.noise(images), setting.noise(images)};
}

}  // namespace mezzo::benchmark
