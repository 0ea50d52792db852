#include "mezzo/models/convnext.h"

#include "mezzo/models/blocks.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"

namespace mezzo {
namespace {

LayerNorm make_norm(int64_t width) { return LayerNorm(width, 1e-6F); }

Conv2d make_patches(int64_t in, int64_t out, int64_t side) {
  return with_normal_weights(Conv2d(in, out, side, {.stride = side}));
}

// Its gain starts below what FP16 holds well, and makes the residual stream FP32.
class Block : public Module {
 public:
  explicit Block(int64_t width)
      : gain_(add_parameter("gamma", Tensor::full({width}, 1e-6F))),
        conv_(add("conv_dw", with_normal_weights(Conv2d(width, width, 7, {.padding = 3, .groups = width})))),
        norm_(add("norm", make_norm(width))),
        mlp_(add("mlp", make_mlp(width, {.mlp = {"fc1", "fc2"}, .activation = gelu}))) {}

 private:
  Tensor forward(const Tensor& x) override { return x + mlp_(norm_(conv_(x))) * gain_; }

  Tensor gain_;
  Module& conv_;
  Module& norm_;
  Module& mlp_;
};

}  // namespace

ConvNext::ConvNext(const ConvNextOptions& options)
    : stem_(add("stem", Sequential(make_patches(options.channels, options.width, options.patch_size),
                                   make_norm(options.width)))),
      stages_(add("stages", Sequential())),
      head_(add("head", NamedSequence()
                            .then("global_pool", Lambda(global_avg_pool))
                            .then("norm", make_norm(8 * options.width))
                            .then("fc", with_normal_weights(Linear(8 * options.width, options.classes))))) {
  for (size_t stage = 0; stage < options.depths.size(); ++stage) {
    const int64_t width = options.width << stage;
    Sequential blocks;
    for (int64_t i = 0; i < options.depths[stage]; ++i) blocks.append(Block(width));
    stages_.append(NamedSequence()
                       .then("downsample", stage == 0
                                               ? Sequential()
                                               : Sequential(make_norm(width / 2), make_patches(width / 2, width, 2)))
                       .then("blocks", std::move(blocks)));
  }
}

std::list<ModelEntry> convnext_entries() {
  std::list<ModelEntry> entries;
  for (const auto& [name, width, depth] :
       {std::tuple{"convnext_tiny", 96, 9}, {"convnext_small", 96, 27}, {"convnext_base", 128, 27}}) {
    const auto build = [width, depth](const ModelCard& card) {
      return std::make_unique<ConvNext>(ConvNextOptions{
          std::ssize(card.classes), card.format.channels, card.small_images ? 2 : 4, width, {3, 3, depth, 3}});
    };
    entries.push_back({.name = name,
                       .build = build,
                       .head = "head.fc",
                       .stem = "stem.0.weight",
                       .benchmark = {224, 128},
                       .wants_adamw = true});
  }
  return entries;
}

}  // namespace mezzo
