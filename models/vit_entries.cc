#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/blocks.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/pretrained.h"
#include "mezzo/models/vit.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

constexpr int64_t kVitDepth = 12;

int64_t patch_size_of(const ModelCard& card) {
  return std::llround(card.option("patch_size", card.small_images ? 4 : 16));
}

VitPool pool_of(const ModelCard& card) {
  return static_cast<VitPool>(std::clamp<int64_t>(std::llround(card.option("pool", 0)), 0, 2));
}

Size2 grid_of(const ModelCard& card) {
  return {card.format.height / patch_size_of(card), card.format.width / patch_size_of(card)};
}

std::unique_ptr<Module> build_vit(int64_t width, const ModelCard& card) {
  return std::make_unique<Vit>(VitOptions{std::ssize(card.classes),
                                          card.format.channels,
                                          {card.format.height, card.format.width},
                                          patch_size_of(card),
                                          width,
                                          kVitDepth,
                                          width / 64,
                                          static_cast<float>(card.option("epsilon", 1e-6)),
                                          card.option("layer_scale", 0) != 0,
                                          drop_path_of(card),
                                          pool_of(card),
                                          card.option("fc_norm", 0) != 0});
}

std::optional<ModelCard> recognize_vit(const ModelEntry& entry, int64_t width, const Checkpoint& weights) {
  const Shape positions = stored_shape(weights, "pos_embed");
  if (positions.size() != 3 || positions[2] != width ||
      count_blocks(weights, "blocks.", ".attn.qkv.weight") != kVitDepth)
    return std::nullopt;
  ModelCard card = imagenet_card(entry, weights, {0.9, Interpolation::kBicubic});
  const int64_t patch = stored_shape(weights, entry.stem).back();
  card.options = {{"patch_size", patch}};
  card.format.height = card.format.width = patch * std::llround(std::sqrt(std::max<int64_t>(positions[1] - 1, 0)));
  if (weights.tensors.contains("fc_norm.weight"))
    card.options.insert({{"fc_norm", 1}, {"pool", static_cast<double>(VitPool::kMean)}});
  if (stored_shape(weights, "head.weight") == Shape{std::ssize(card.classes), 2 * width})
    card.options["pool"] = static_cast<double>(VitPool::kBoth);
  if (weights.tensors.contains("blocks.0.ls1.gamma")) {
    card.options["layer_scale"] = 1;
  } else {
    card.statistics.mean = card.statistics.deviation = std::vector(card.format.channels, 127.5F);
  }
  return card;
}

// [to, from]. timm antialiases as Pillow does; transformers takes PyTorch's plain cubic, which repeats the edge.
Tensor cubic_weights(int64_t to, int64_t from, bool antialiases) {
  const double step = static_cast<double>(from) / static_cast<double>(to);
  const double widening = antialiases ? std::max(step, 1.0) : 1;
  const double a = antialiases ? -0.5 : -0.75;
  std::vector<float> weights(to * from);
  for (int64_t i = 0; i < to; ++i) {
    const std::span row(&weights[i * from], from);
    const double centre = (static_cast<double>(i) + 0.5) * step - 0.5;
    for (int64_t k = antialiases ? 0 : -2; k < from + (antialiases ? 0 : 2); ++k) {
      const double x = std::abs(static_cast<double>(k) - centre) / widening;
      row[std::clamp<int64_t>(k, 0, from - 1)] += static_cast<float>(x < 1   ? ((a + 2) * x - a - 3) * x * x + 1
                                                                     : x < 2 ? a * (((x - 5) * x + 8) * x - 4)
                                                                             : 0);
    }
    const float total = std::accumulate(row.begin(), row.end(), 0.0F);
    for (float& weight : row) weight /= total;
  }
  return Tensor::from_values(weights, {to, from});
}

void resample_positions(PretrainedWeights& pretrained, const ModelCard& card) {
  const Tensor all = pretrained.weights.get("pos_embed");
  require(all.rank() == 3, "{}: pos_embed must have three axes", pretrained.weights.source);
  const int64_t count = all.size(1) - 1;
  Size2 from = grid_of(pretrained.card);
  if (from.height * from.width != count) from = std::llround(std::sqrt(count));  // DINOv2 has more than its images need
  const Size2 to = grid_of(card);
  if (from.height * from.width != count || count == 0 || (from.height == to.height && from.width == to.width)) return;
  const bool antialiases = !pretrained.is_of_transformers;
  const Tensor rows = matmul(cubic_weights(to.height, from.height, antialiases),
                             reshape(slice(all, 1, 1, count + 1), {from.height, -1}));
  const Tensor grid =
      matmul(cubic_weights(to.width, from.width, antialiases), reshape(rows, {to.height, from.width, -1}));
  pretrained.weights.set("pos_embed", concatenate({slice(all, 1, 0, 1), reshape(grid, {1, -1, all.size(2)})}, 1));
}

Counterpart vit_counterpart(const ModelCard& card) {
  std::string more;
  std::vector<std::string> differences;
  const auto note = [&](bool differs, const std::string& argument, const std::string& difference) {
    if (!differs) return;
    more += ", " + argument;
    differences.push_back(difference);
  };
  const int64_t height = card.format.height;
  const int64_t width = card.format.width;
  const double epsilon = card.option("epsilon", 1e-6);
  note(height != 224 || width != 224, fmt::format("img_size=({}, {})", height, width),
       fmt::format("its images are {}x{}", width, height));
  note(patch_size_of(card) != 16, fmt::format("patch_size={}", patch_size_of(card)),
       fmt::format("its patches are {} pixels wide", patch_size_of(card)));
  note(card.option("layer_scale", 0) != 0, "init_values=1.0", "it has layer scales");
  note(epsilon != 1e-6, fmt::format("norm_layer=lambda width, **_: torch.nn.LayerNorm(width, {})", epsilon),
       fmt::format("its norms' epsilon is {}", epsilon));
  const bool has_fc_norm = card.option("fc_norm", 0) != 0;
  note(pool_of(card) == VitPool::kMean, R"(global_pool="avg")", "its head reads the mean of the patches");
  note(has_fc_norm != (pool_of(card) == VitPool::kMean), has_fc_norm ? "fc_norm=True" : "fc_norm=False",
       has_fc_norm ? "its last norm follows the pool" : "its last norm comes before the pool");
  Counterpart theirs = timm_counterpart(card.model + "_patch16_224", card, more);
  if (pool_of(card) == VitPool::kBoth) {
    theirs.python += fmt::format(
        "; model.head = torch.nn.Linear(2 * model.embed_dim, {}); model.pool = lambda x, cat=torch.cat: cat([x[:, 0], "
        "x[:, 1:].mean(1)], 1)",
        card.classes.size());
    differences.emplace_back("its head reads the class token and the mean of the patches");
  }
  theirs.differences.insert(theirs.differences.end(), differences.begin(), differences.end());
  return theirs;
}

}  // namespace

std::list<ModelEntry> vit_entries() {
  std::list<ModelEntry> entries;
  for (const auto& [size, width] : {std::pair{"tiny", 192L}, {"small", 384}, {"base", 768}}) {
    ModelEntry& entry = entries.emplace_back(ModelEntry{
        .name = fmt::format("vit_{}", size),
        .build = std::bind_front(build_vit, width),
        .head = "head",
        .stem = "patch_embed.proj.weight",
        .published_as = {fmt::format("deit_{}_patch16_224", size), fmt::format("deit_{}_patch16_384", size)},
        .adapt = resample_positions,
        .counterpart = vit_counterpart,
        .benchmark = {224, 128},
        .wants_adamw = true,
        // DINOv2's features are lost at a rate that suits the others.
        .fine_tuning_lr = [](const ModelCard& card) { return card.option("layer_scale", 0) != 0 ? 1e-5F : 1e-4F; },
        .parameters =
            (1 + 197 + 16 * 16 * 3 + 1 + 2 + 1000L) * width + 1000 + kVitDepth * transformer_block_size(width)});
    for (const char* variant :
         {"patch16_224", "patch16_384", "patch32_224", "patch32_384", "patch8_224", "patch14_dinov2"})
      entry.published_as.push_back(fmt::format("vit_{}_{}", size, variant));
    entry.recognize = std::bind_front(recognize_vit, entry, width);
  }
  return entries;
}

}  // namespace mezzo
