// GPT-2 and the ViT with nothing but the plainest layers.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

constexpr int64_t kVocabulary = 50'257;
constexpr int64_t kClasses = 1000;
constexpr int64_t kPatch = 16;

class Block : public Module {
 public:
  Block(int64_t width, bool causal)
      : causal_(causal),
        norm_(add("norm", LayerNorm(width))),
        attention_(add("attention", MultiheadAttention(width, width / 64))),
        mlp_(
            add("mlp", Sequential(LayerNorm(width), Linear(width, 4 * width), Lambda(gelu), Linear(4 * width, width)))),
        first_gain_(add_parameter("first_gain", Tensor::full({width}, 0.1F))),
        second_gain_(add_parameter("second_gain", Tensor::full({width}, 0.1F))) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor mixed = x + attention_(norm_(x), {.causal = causal_}) * first_gain_;
    return mixed + mlp_(mixed) * second_gain_;
  }

  bool causal_;
  Module& norm_;
  MultiheadAttention& attention_;
  Module& mlp_;
  Tensor first_gain_;
  Tensor second_gain_;
};

// The parameters are FP32, so the stream that the blocks add to is too.
class Transformer : public Module {
 public:
  Transformer(bool of_images, int64_t width, int64_t depth, int64_t tokens)
      : positions_(add_parameter("positions", random_normal({tokens, width}, 0.02F))),
        norm_(add("norm", LayerNorm(width))) {
    for (int64_t i = 0; i < depth; ++i) blocks_.append(Block(width, !of_images));
    if (of_images) {
      patches_ = &add("patches", Conv2d(3, width, kPatch, {.stride = kPatch}));
      head_ = &add("head", Linear(width, kClasses));
    }
    table_ = add_parameter("table", random_normal({of_images ? 1 : kVocabulary, width}, 0.02F));
  }

 private:
  Tensor forward(const Tensor& x) override {
    const int64_t width = table_.size(1);
    if (patches_ == nullptr)
      return linear(reshape(norm_(blocks_(embedding(x, table_) + positions_)), {-1, width}), table_);
    const Tensor patches = reshape((*patches_)(x), {x.size(0), -1, width});
    return (*head_)(
        norm_(select(blocks_(concatenate({expand(table_, {x.size(0), 1, width}), patches}, 1) + positions_), 1, 0)));
  }

  Tensor positions_;
  Tensor table_;
  Module& norm_;
  Sequential& blocks_ = add("blocks", Sequential());
  Module* patches_ = nullptr;
  Module* head_ = nullptr;
};

}  // namespace

Workload transformer(const Setting& setting, bool of_images, int64_t width, int64_t depth, int64_t length) {
  const int64_t batch = setting.batch;
  const auto model = std::make_shared<Transformer>(of_images, width, depth,
                                                   of_images ? 1 + (length / kPatch) * (length / kPatch) : length);
  if (of_images) return {model, setting.noise({batch, length, length, 3}), setting.ids({batch}, kClasses)};
  return {model, setting.ids({batch, length}, kVocabulary), setting.ids({batch * length}, kVocabulary)};
}

}  // namespace mezzo::benchmark
