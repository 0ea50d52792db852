// Llama, as transformers writes it.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

struct Projection : Module {
  Projection(int64_t in, int64_t out, int64_t rank) : base(add("base", Linear(in, out, {.bias = false}))) {
    if (rank) low = &add("low", Sequential(Linear(in, rank, {.bias = false}), Linear(rank, out, {.bias = false})));
  }
  Tensor forward(const Tensor& x) override { return low ? base(x) + (*low)(x) * 0.5F : base(x); }
  Module& base;
  Module* low = nullptr;
};

struct LlamaBlock : Module {
  explicit LlamaBlock(const LlamaSize& size) : s(size) {}
  Tensor forward(const Tensor& x) override { return x; }
  Tensor run(const Tensor& x, const Tensor& cos, const Tensor& sin) {
    const auto rotate = [&](const Tensor& t) {
      return t * cos + concatenate({-slice(t, 3, 32, 64), slice(t, 3, 0, 32)}, 3) * sin;
    };
    const auto repeat = [&](const Tensor& t) {
      const int64_t n = t.size(0), length = t.size(2);
      return reshape(expand(reshape(t, {n, s.shared_heads, 1, length, 64}),
                            {n, s.shared_heads, s.width / 64 / s.shared_heads, length, 64}),
                     {n, -1, length, 64});
    };
    const Tensor h = norm1(x);
    const Tensor mixed =
        x + o(join_heads(attention(rotate(split_heads(q(h), 64)), repeat(rotate(split_heads(k(h), 64))),
                                   repeat(split_heads(v(h), 64)), {.causal = true})));
    const Tensor m = norm2(mixed);
    return mixed + down(silu(gate(m)) * up(m));
  }
  LlamaSize s;
  Module &norm1 = add("norm1", RmsNorm(s.width)), &norm2 = add("norm2", RmsNorm(s.width));
  Module &q = add("q", Projection(s.width, s.width, s.rank)), &o = add("o", Projection(s.width, s.width, s.rank));
  Module& k = add("k", Projection(s.width, s.shared_heads * 64, s.rank));
  Module& v = add("v", Projection(s.width, s.shared_heads * 64, s.rank));
  Module &gate = add("gate", Projection(s.width, s.hidden, s.rank)),
         &up = add("up", Projection(s.width, s.hidden, s.rank));
  Module& down = add("down", Projection(s.hidden, s.width, s.rank));
};

struct Llama : Module {
  Llama(const LlamaSize& size, Device device, DType type) : s(size) {
    for (int i = 0; i < s.depth; ++i) blocks.push_back(&add("h" + std::to_string(i), LlamaBlock(s)));
    std::vector<float> c, n;
    for (int64_t i = 0; i < s.length * 64; ++i) {
      const int64_t position = i / 64;
      const double angle = static_cast<double>(position) * std::pow(1e4, -static_cast<double>(i % 32) / 32);
      c.push_back(std::cos(angle)), n.push_back(std::sin(angle));
    }
    cos = Tensor::from_values(c, {s.length, 64}, type, device),
    sin = Tensor::from_values(n, {s.length, 64}, type, device);
  }
  Tensor forward(const Tensor& ids) override {
    Tensor x = embedding(ids, words);
    for (LlamaBlock* block : blocks) x = block->call([&] { return block->run(x, cos, sin); });
    return reshape(linear(norm(x), words), {-1, s.vocabulary});
  }
  LlamaSize s;
  Tensor words = add_parameter("words", random_normal({s.vocabulary, s.width}, 0.02F)), cos, sin;
  Module& norm = add("norm", RmsNorm(s.width));
  std::vector<LlamaBlock*> blocks;
};

}  // namespace

Workload llama(const Setting& setting, const LlamaSize& size) {
  const auto model = std::make_shared<Llama>(size, setting.device, setting.half);
  if (size.rank > 0) model->freeze();
  model->visit([](Module& layer) {
    if (layer.path().ends_with(".low")) layer.unfreeze();
  });
  const Tensor ids = setting.ids({setting.batch, size.length}, size.vocabulary);
  return {model, ids, ids.view({ids.numel()})};
}

}  // namespace mezzo::benchmark
