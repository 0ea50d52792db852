// A shallow, wide network for images of about 32 pixels, shaped like that of Keller Jordan's CIFAR-10 speed record.

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/blocks.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/whitening.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// Its bias puts most of the whitened values where GELU is nearly straight. It then need not train, and a frozen stem
// spares backward its largest tensors.
Conv2d make_cifarnet_stem(int64_t channels) {
  Conv2d conv(channels, 24, 2);
  conv.bias.fill(0.75F);
  return conv;
}

// Its first filters start as the identity, so the whitened image reaches the last layers at once.
Conv2d make_passing_conv(int64_t in, int64_t out) {
  Conv2d conv(in, out, 3, {.padding = 1, .bias = false});
  const Tensor passing = conv.weight.detach().view({in, 3, 3, in});
  std::vector<float> identity(passing.numel());
  for (int64_t channel = 0; channel < in; ++channel) identity[(channel * 9 + 4) * in + channel] = 1;
  passing.copy_from(Tensor::from_values(identity, passing.shape()));
  return conv;
}

NamedSequence make_cifarnet_group(int64_t in, int64_t out) {
  // A run has so few steps that the running statistics must follow closely.
  const BatchNormLayerOptions norm{.momentum = 0.4F, .learns_gain = false};
  return NamedSequence()
      .then("conv1", make_passing_conv(in, out))
      .then("pool", Lambda([](const Tensor& x) { return max_pool2d(x); }))
      .then("norm1", BatchNorm(out, norm))
      .then("act1", Lambda(gelu))
      .then("conv2", make_passing_conv(out, out))
      .then("norm2", BatchNorm(out, norm))
      .then("act2", Lambda(gelu));
}

std::unique_ptr<Module> build_cifarnet(const ModelCard& card) {
  require(std::min(card.format.height, card.format.width) >= 9, "cifarnet needs images of at least 9 pixels each way");
  Sequential groups;
  for (const auto& [in, out] : {std::pair{24, 64}, {64, 256}, {256, 256}}) groups.append(make_cifarnet_group(in, out));
  // Maxima are large and alike, so unscaled they would start the loss high.
  const auto largest = [](const Tensor& x) { return max_along(reshape(x, {x.size(0), -1, x.size(3)}), 1) * 0.125F; };
  return std::make_unique<NamedSequence>(NamedSequence()
                                             .then("stem", make_cifarnet_stem(card.format.channels))
                                             .then("act", Lambda(gelu))
                                             .then("groups", std::move(groups))
                                             .then("pool", Lambda(largest))
                                             .then("head", Linear(256, std::ssize(card.classes), {.bias = false})));
}

void whiten_stem(Module& model, const Tensor& images) {
  start_as_whitening(dynamic_cast<Conv2d&>(model.layer("stem")).weight, images);
}

}  // namespace

std::list<ModelEntry> cifarnet_entries() {
  return {{.name = "cifarnet",
           .build = build_cifarnet,
           .image_size = 32,
           .head = "head",
           .stem = "stem.weight",
           .benchmark = {32, 2000},
           .start_from_images = whiten_stem}};
}

}  // namespace mezzo
