#include "mezzo/models/mobile_blocks.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

class SqueezeAndExcite : public Module {
 public:
  SqueezeAndExcite(int64_t channels, int64_t squeezed, Excitation excitation)
      : reduce_(add("conv_reduce", Conv2d(channels, squeezed, 1))),
        expand_(add("conv_expand", Conv2d(squeezed, channels, 1))),
        excitation_(excitation) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor means = reshape(global_avg_pool(x), {x.size(0), 1, 1, x.size(3)});
    return x * excitation_.gate(expand_(excitation_.inner(reduce_(means))));
  }

  Module& reduce_;
  Module& expand_;
  Excitation excitation_;
};

class InvertedResidual : public Module {
 public:
  InvertedResidual(int64_t in, const MobileBlock& block, Excitation excitation, float drop_path)
      : has_shortcut_(block.stride == 1 && in == block.out) {
    const bool expands = block.expanded != in;
    int norms = 0;
    const auto then = [&](const std::string& name, Conv2d conv, Activation activation) {
      const int64_t channels = conv.weight.size(0);
      steps_.emplace_back(&add(name, std::move(conv)), nullptr);
      steps_.emplace_back(&add(fmt::format("bn{}", ++norms), BatchNorm(channels)), activation);
    };
    if (expands) then("conv_pw", make_mobile_conv(in, block.expanded), block.activation);
    then("conv_dw", make_mobile_conv(block.expanded, block.expanded, block.filter, block.stride, block.expanded),
         block.activation);
    if (block.squeezed > 0)
      steps_.emplace_back(&add("se", SqueezeAndExcite(block.expanded, block.squeezed, excitation)), nullptr);
    then(expands ? "conv_pwl" : "conv_pw", make_mobile_conv(block.expanded, block.out), nullptr);
    if (has_shortcut_ && drop_path > 0) steps_.emplace_back(&add("drop_path", DropPath(drop_path)), nullptr);
  }

 private:
  Tensor forward(const Tensor& x) override {
    Tensor y = x;
    for (const auto& [layer, activation] : steps_) y = activation != nullptr ? activation((*layer)(y)) : (*layer)(y);
    return has_shortcut_ ? y + x : y;
  }

  std::vector<std::pair<Module*, Activation>> steps_;
  bool has_shortcut_;
};

// The family's members differ in little but their widths and depths, so this holds the weights against a model.
std::optional<ModelCard> recognize_by_shapes(const ModelEntry& entry, const Checkpoint& weights) {
  if (!weights.tensors.contains(entry.stem)) return std::nullopt;
  const ModelCard card = imagenet_card(entry, weights);
  const Scoped blank(thread_context().draws_zeros, true);
  const Scoped unchanged(random_state(), random_state());
  const auto fits = [&](const NamedTensor& own) {
    return own.name.starts_with(entry.head) || own.tensor.rank() > 1 ||
           stored_shape(weights, own.name) == own.tensor.shape();
  };
  const std::unique_ptr<Module> model = entry.build({.classes = {""}, .format = card.format});
  return std::ranges::all_of(model->parameters(), fits) ? std::optional(card) : std::nullopt;
}

}  // namespace

// He's start, with the fan-out of one group.
Conv2d make_mobile_conv(int64_t in, int64_t out, int64_t filter, int64_t stride, int64_t groups) {
  Conv2d conv(in, out, filter, {.stride = stride, .padding = filter / 2, .groups = groups, .bias = false});
  conv.weight.copy_from(random_normal(
      conv.weight.shape(), std::sqrt(2 * static_cast<float>(groups) / static_cast<float>(out * filter * filter))));
  return conv;
}

Sequential make_mobile_stages(int64_t in, const std::vector<std::vector<MobileBlock>>& stages, Excitation excitation,
                              float drop_path) {
  int64_t all_blocks = 0;
  for (const auto& blocks : stages) all_blocks += std::ssize(blocks);
  Sequential all;
  int64_t number = 0;
  for (const auto& blocks : stages) {
    Sequential stage;
    for (const MobileBlock& block : blocks)
      stage.append(InvertedResidual(std::exchange(in, block.out), block, excitation,
                                    drop_path_at(number++, all_blocks, drop_path)));
    all.append(std::move(stage));
  }
  return all;
}

ModelEntry mobile_entry(const std::string& name, const std::string& architecture, decltype(ModelEntry::build) build) {
  ModelEntry entry{.name = name,
                   .build = std::move(build),
                   .head = "classifier",
                   .stem = "conv_stem.weight",
                   .published_as = {architecture},
                   .wants_adamw = true};
  entry.recognize = std::bind_front(recognize_by_shapes, entry);
  entry.counterpart = [architecture](const ModelCard& card) {
    Counterpart theirs = timm_counterpart(architecture, card);
    if (!card.small_images) return theirs;
    theirs.python += "; model.conv_stem.stride = (1, 1)";
    theirs.differences.emplace_back("as it is for small images, conv_stem does not stride");
    return theirs;
  };
  return entry;
}

}  // namespace mezzo
