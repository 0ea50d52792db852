// MLP-Mixer S/16, which transposes its tokens and channels in each block.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct MixerBlock : Module {
  Tensor forward(const Tensor& x) override {
    const Tensor mixed = x + transpose(tokens(transpose(norm(x), 1, 2)), 1, 2);
    return mixed + channels(mixed);
  }
  Module& norm = add("norm", LayerNorm(512));
  Module& tokens = add("tokens", Sequential(Linear(196, 256), Lambda(gelu), Linear(256, 196)));
  Module& channels = add("channels", Sequential(LayerNorm(512), Linear(512, 2048), Lambda(gelu), Linear(2048, 512)));
};

}  // namespace

Workload mixer(const Setting& setting) {
  Sequential net(Conv2d(3, 512, 16, {.stride = 16}),
                 Lambda([](const Tensor& x) { return reshape(x, {-1, 196, 512}); }));
  for (int i = 0; i < 8; ++i) net.append(MixerBlock());
  net.append(Sequential(LayerNorm(512), Lambda([](const Tensor& x) { return mean_along(x, 1); }), Linear(512, 1000)));
  return setting.classifier(std::move(net));
}

}  // namespace mezzo::benchmark
