// BERT-base, fine-tuned on padded rows.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct BertBlock : Module {
  explicit BertBlock(Tensor padding) : mask(std::move(padding)) {}
  Tensor forward(const Tensor& x) override {
    const Tensor mixed =
        norm1(x + drop(o(join_heads(attention(split_heads(q(x), 64), split_heads(k(x), 64), split_heads(v(x), 64),
                                              {.mask = mask, .dropout = 0.1F})))));
    return norm2(mixed + mlp(mixed));
  }
  Tensor mask;
  Module &q = add("q", Linear(768, 768)), &k = add("k", Linear(768, 768)), &v = add("v", Linear(768, 768));
  Module &o = add("o", Linear(768, 768)), &drop = add("drop", Dropout(0.1F));
  Module &norm1 = add("norm1", LayerNorm(768)), &norm2 = add("norm2", LayerNorm(768));
  Module& mlp = add("mlp", Sequential(Linear(768, 3072), Lambda(gelu), Linear(3072, 768), Dropout(0.1F)));
};

Sequential bert_base(int64_t batch, Device device) {
  std::vector<float> hidden;
  hidden.reserve(batch * 256);
  for (int64_t i = 0; i < batch * 256; ++i) hidden.push_back(i % 256 < 256 - i / 256 * 37 % 128 ? 0 : -10000);
  const Tensor mask = Tensor::from_values(hidden, {batch, 1, 1, 256}, DType::kFloat32, device);
  Sequential net(Embedding(30522, 768), LayerNorm(768), Dropout(0.1F));
  for (int i = 0; i < 12; ++i) net.append(BertBlock(mask));
  net.append(Sequential(Lambda([](const Tensor& x) { return select(x, 1, 0); }), Linear(768, 2)));
  return net;
}

}  // namespace

Workload bert(const Setting& setting) {
  return {std::make_shared<Sequential>(bert_base(setting.batch, setting.device)),
          setting.ids({setting.batch, 256}, 30522), setting.ids({setting.batch}, 2)};
}

}  // namespace mezzo::benchmark
