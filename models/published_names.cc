#include <algorithm>
#include <ranges>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/published.h"

namespace mezzo {
namespace {

using Renames = std::vector<std::pair<std::string, std::string>>;

void rename_all(Checkpoint& weights, const std::function<std::string(std::string)>& rename) {
  for (auto& [name, tensor] : std::exchange(weights.tensors, {})) {
    const bool is_new = weights.tensors.emplace(rename(name), std::move(tensor)).second;
    require(is_new, "{}: two of its tensors stand for {}", weights.source, rename(name));
  }
}

// In their order, each anywhere in a name.
void rename_parts(Checkpoint& weights, const Renames& renames) {
  rename_all(weights, [&](std::string name) {
    for (const auto& [from, to] : renames) name = replaced(name, from, to);
    return name;
  });
}

bool has_part(const Checkpoint& weights, std::string_view part) {
  return std::ranges::any_of(std::views::keys(weights.tensors),
                             [&](const std::string& name) { return name.find(part) != std::string::npos; });
}

void rename_resnet(Checkpoint& weights) {
  Renames renames = {{"resnet.", ""},
                     {"embedder.embedder.convolution", "conv1"},
                     {"embedder.embedder.normalization", "bn1"},
                     {"shortcut.convolution", "downsample.0"},
                     {"shortcut.normalization", "downsample.1"},
                     {"classifier.1", "fc"}};
  for (int i = 0; i < 4; ++i) {
    renames.emplace_back(fmt::format("encoder.stages.{}.layers", i), fmt::format("layer{}", i + 1));
    renames.emplace_back(fmt::format("layer.{}.convolution", i), fmt::format("conv{}", i + 1));
    renames.emplace_back(fmt::format("layer.{}.normalization", i), fmt::format("bn{}", i + 1));
  }
  rename_parts(weights, renames);
}

// One above another.
void join_projections(Checkpoint& weights) {
  constexpr std::string_view kQuery = "attn.query.";
  for (auto query = weights.tensors.begin(); query != weights.tensors.end();) {
    const std::string name = query->first;
    if (name.find(kQuery) != std::string::npos && !query->second.shape.empty()) {
      StoredTensor joined = weights.tensors.extract(name).mapped();
      for (const char* part : {"attn.key.", "attn.value."}) {
        const auto next = weights.tensors.extract(replaced(name, kQuery, part));
        require(next && next.mapped().dtype == joined.dtype, "{}: {} has no partner in {}", weights.source, name, part);
        joined.bytes.insert(joined.bytes.end(), next.mapped().bytes.begin(), next.mapped().bytes.end());
      }
      joined.shape[0] *= 3;
      weights.tensors[replaced(name, kQuery, "attn.qkv.")] = std::move(joined);
    }
    query = weights.tensors.upper_bound(name);
  }
}

void rename_vit(Checkpoint& weights) {
  rename_parts(weights, {{"vit.", ""},
                         {"dinov2.", ""},
                         {"embeddings.patch_embeddings.projection", "patch_embed.proj"},
                         {"embeddings.position_embeddings", "pos_embed"},
                         {"embeddings.", ""},
                         {"encoder.layer.", "blocks."},
                         {"layers.", "blocks."},
                         {"attention.q_proj", "attn.query"},
                         {"attention.k_proj", "attn.key"},
                         {"attention.v_proj", "attn.value"},
                         {"attention.o_proj", "attn.proj"},
                         {"attention.attention.", "attn."},
                         {"attention.output.dense", "attn.proj"},
                         {"intermediate.dense", "mlp.fc1"},
                         {"output.dense", "mlp.fc2"},
                         {"layernorm_before", "norm1"},
                         {"layernorm_after", "norm2"},
                         {"layernorm", "norm"},
                         {"layer_scale", "ls"},
                         {"lambda1", "gamma"},
                         {"classifier", "head"}});
  // Only pretraining uses these.
  std::erase_if(weights.tensors,
                [](const auto& entry) { return entry.first == "mask_token" || entry.first.starts_with("pooler."); });
  join_projections(weights);
}

}  // namespace

void strip_wrappers(Checkpoint& weights) {
  rename_all(weights, [](std::string name) {
    for (size_t before = 0; std::exchange(before, name.size()) != name.size();) {
      for (const std::string_view wrapper : {"module.", "model.", "_orig_mod.", "timm_model."})
        name.erase(0, name.starts_with(wrapper) ? wrapper.size() : 0);
    }
    return name;
  });
}

bool rename_from_transformers(Checkpoint& weights) {
  const bool is_resnet = has_part(weights, "embedder.embedder.");
  const bool is_vit = has_part(weights, "embeddings.patch_embeddings.projection");
  if (is_resnet) rename_resnet(weights);
  if (is_vit) rename_vit(weights);
  return is_resnet || is_vit;
}

}  // namespace mezzo
