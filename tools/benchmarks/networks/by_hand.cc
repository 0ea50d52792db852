// A small language model whose attention, norms and GEGLU are all written out.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct HandNorm : Module {
  Tensor forward(const Tensor& x) override { return x * rsqrt(mean_along(pow(x, 2), -1, true) + 1e-6F) * gain; }
  Tensor gain = add_parameter("gain", Tensor::full({512}, 1));
};

struct HandBlock : Module {
  explicit HandBlock(Tensor causal) : mask(std::move(causal)) {}
  Tensor forward(const Tensor& x) override {
    const Tensor all = qkv(x);
    const auto part = [&](int64_t i) { return split_heads(slice(all, 2, i * 512, (i + 1) * 512), 64); };
    const Tensor weights = softmax(matmul(part(0), transpose(part(1), 2, 3)) / 8 + mask);
    const Tensor mixed = x + out(join_heads(matmul(weights, part(2))));
    const Tensor both = up(mixed);
    const Tensor gate = slice(both, 2, 0, 1024);
    const Tensor gelu = gate * 0.5F * (tanh((gate + gate * gate * gate * 0.044715F) * 0.7978846F) + 1);
    return mixed + down(gelu * slice(both, 2, 1024, 2048));
  }
  Tensor mask;
  Module &qkv = add("qkv", Sequential(HandNorm(), Linear(512, 1536))), &out = add("out", Linear(512, 512));
  Module &up = add("up", Sequential(HandNorm(), Linear(512, 2048))), &down = add("down", Linear(1024, 512));
};

}  // namespace

Workload by_hand(const Setting& setting) {
  std::vector<float> later(256L * 256);
  for (int i = 0; i < 256 * 256; ++i) later[i] = i % 256 > i / 256 ? -INFINITY : 0;
  const Tensor mask = Tensor::from_values(later, {256, 256}, setting.half, setting.device);
  const auto net = std::make_shared<Sequential>(Embedding(4096, 512));
  for (int i = 0; i < 6; ++i) net->append(HandBlock(mask));
  net->append(
      Sequential(HandNorm(), Linear(512, 4096), Lambda([](const Tensor& x) { return reshape(x, {-1, 4096}); })));
  return {net, setting.ids({setting.batch, 256}, 4096), setting.ids({setting.batch * 256}, 4096)};
}

}  // namespace mezzo::benchmark
