#include "mezzo/models/convnext.h"

#include <numeric>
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
class ConvNextBlock : public Module {
 public:
  ConvNextBlock(int64_t width, float drop_path)
      : gain_(add_parameter("gamma", Tensor::full({width}, 1e-6F))),
        conv_(add("conv_dw", with_normal_weights(Conv2d(width, width, 7, {.padding = 3, .groups = width})))),
        norm_(add("norm", make_norm(width))),
        mlp_(add("mlp", make_mlp(width, {.mlp = {"fc1", "fc2"}, .activation = gelu}))),
        drop_(drop_path > 0 ? &add("drop_path", DropPath(drop_path)) : nullptr) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor branch = mlp_(norm_(conv_(x))) * gain_;
    return x + (drop_ != nullptr ? (*drop_)(branch) : branch);
  }

  Tensor gain_;
  Module& conv_;
  Module& norm_;
  Module& mlp_;
  Module* drop_;
};

Counterpart convnext_counterpart(const ModelCard& card) {
  Counterpart theirs = timm_counterpart(card.model, card);
  if (!card.small_images) return theirs;
  // timm's own patch_size=2 would also halve the image before the first stage.
  theirs.python +=
      fmt::format("; model.stem[0] = torch.nn.Conv2d({}, model.stem[0].out_channels, 2, 2)", card.format.channels);
  theirs.differences.emplace_back("as it is for small images, its patches are 2 pixels wide");
  return theirs;
}

}  // namespace

ConvNext::ConvNext(const ConvNextOptions& options)
    : stem_(add("stem", Sequential(make_patches(options.channels, options.width, options.patch_size),
                                   make_norm(options.width)))),
      stages_(add("stages", Sequential())),
      head_(add("head", NamedSequence()
                            .then("global_pool", Lambda(global_avg_pool))
                            .then("norm", make_norm(8 * options.width))
                            .then("fc", with_normal_weights(Linear(8 * options.width, options.classes))))) {
  const int64_t all_blocks = std::accumulate(options.depths.begin(), options.depths.end(), int64_t{0});
  int64_t number = 0;
  for (size_t stage = 0; stage < options.depths.size(); ++stage) {
    const int64_t width = options.width << stage;
    Sequential blocks;
    for (int64_t i = 0; i < options.depths[stage]; ++i)
      blocks.append(ConvNextBlock(width, drop_path_at(number++, all_blocks, options.drop_path)));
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
      return std::make_unique<ConvNext>(ConvNextOptions{std::ssize(card.classes),
                                                        card.format.channels,
                                                        card.small_images ? 2 : 4,
                                                        width,
                                                        {3, 3, depth, 3},
                                                        drop_path_of(card)});
    };
    ModelEntry& entry = entries.emplace_back(ModelEntry{.name = name,
                                                        .build = build,
                                                        .head = "head.fc",
                                                        .stem = "stem.0.weight",
                                                        .published_as = {name},
                                                        .counterpart = convnext_counterpart,
                                                        .benchmark = {224, 128},
                                                        .wants_adamw = true,
                                                        .fine_tuning_lr = [](const ModelCard&) { return 1e-4F; }});
    entry.recognize = [entry, width, depth](const Checkpoint& weights) {
      const bool fits = stored_shape(weights, "stages.0.blocks.0.gamma") == Shape{width} &&
                        count_blocks(weights, "stages.2.blocks.", ".gamma") == depth;
      return fits ? std::optional(imagenet_card(entry, weights)) : std::nullopt;
    };
  }
  return entries;
}

}  // namespace mezzo
