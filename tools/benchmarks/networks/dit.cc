// A diffusion transformer of DiT-S/2's size, whose norms and branches are modulated for each sample.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct DitBlock : Module {
  explicit DitBlock(Tensor times) : time(std::move(times)) {}
  Tensor forward(const Tensor& x) override {
    const Tensor all = reshape(modulation(silu(time)), {-1, 1, 6L * 384});
    const auto part = [&](int64_t i) { return slice(all, 2, i * 384, (i + 1) * 384); };
    const Tensor mixed = x + part(2) * attend(layer_norm(x) * (part(1) + 1) + part(0));
    return mixed + part(5) * mlp(layer_norm(mixed) * (part(4) + 1) + part(3));
  }
  Tensor time;
  Module& modulation = add("modulation", Linear(384, 6L * 384));
  Module& attend = add("attend", MultiheadAttention(384, 6));
  Module& mlp = add("mlp", Sequential(Linear(384, 1536), Lambda(gelu_tanh), Linear(1536, 384)));
};

}  // namespace

Workload dit(const Setting& setting) {
  const Tensor time = setting.noise({setting.batch, 384});
  const auto net = std::make_shared<Sequential>(Linear(16, 384));
  for (int i = 0; i < 12; ++i) net->append(DitBlock(time));
  net->append(Sequential(LayerNorm(384), Linear(384, 16)));
  return {net, setting.noise({setting.batch, 256, 16}), setting.noise({setting.batch, 256, 16})};
}

}  // namespace mezzo::benchmark
