// Times a transformer that is written as a user would, with nothing that Mezzo 0.1 lacked. Prints one JSON line.
// usage: own_transformer images|tokens WIDTH DEPTH BATCH LENGTH   (for images, LENGTH is their side)

#include <mezzo/mezzo.h>

#include <algorithm>
#include <chrono>
#include <iostream>

using namespace mezzo;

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

Tensor random_ids(const Shape& shape, int64_t kinds) {
  const std::vector<float> draws = random_uniform(shape, 0, static_cast<float>(kinds - 1)).values();
  return Tensor::from_labels({draws.begin(), draws.end()}, Device::best()).view(shape);
}

}  // namespace

int main(int argc, char** argv) try {
  using Clock = std::chrono::steady_clock;
  if (argc != 6) throw InvalidInput("usage: own_transformer images|tokens WIDTH DEPTH BATCH LENGTH");
  const Clock::time_point start = Clock::now();
  const auto seconds = [&] { return std::chrono::duration<double>(Clock::now() - start).count(); };
  const bool of_images = std::string(argv[1]) == "images";
  const int64_t batch = std::stol(argv[4]);
  const int64_t length = std::stol(argv[5]);
  const Device device = Device::best();
  Transformer model(of_images, std::stol(argv[2]), std::stol(argv[3]),
                    of_images ? 1 + (length / kPatch) * (length / kPatch) : length);
  model.to(device, Precision::kFp16);
  AdamW optimizer(model, {.lr = 1e-4F, .loss_scale = LossScaleOptions{.initial = 1024}});
  const Tensor inputs =
      of_images ? random_normal({batch, length, length, 3}).to(device) : random_ids({batch, length}, kVocabulary);
  const Tensor labels = of_images ? random_ids({batch}, kClasses) : random_ids({batch * length}, kVocabulary);
  CapturedStep step(device, [&] {
    optimizer.backward(cross_entropy(model(inputs), labels));
    optimizer.step();
  });
  step();
  synchronize(device);
  const double first = seconds();
  reset_peak_memory(device);
  step();
  std::vector<double> times(7);
  for (double& time : times) {
    synchronize(device);
    const double before = seconds();
    for (int i = 0; i < 10; ++i) step();
    synchronize(device);
    time = (seconds() - before) * 100;
  }
  if (optimizer.status().skipped_steps > 0) throw Diverged("a step was skipped, so the times leave out its update");
  std::ranges::sort(times);
  std::cout << R"({"ms":)" << times[3] << R"(,"peak_gib":)" << static_cast<double>(memory_use(device).peak) * 0x1p-30
            << R"(,"first_step_s":)" << first << "}\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
