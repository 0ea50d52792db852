// A shallow, wide network for images of about 32 pixels, shaped like that of Keller Jordan's CIFAR-10 speed record.

#include "mezzo/framework/runtime/require.h"
#include "mezzo/models/blocks.h"
#include "mezzo/models/entries.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

NamedSequence make_cifarnet_group(int64_t in, int64_t out) {
  const auto conv = [out](int64_t from) { return Conv2d(from, out, 3, {.padding = 1, .bias = false}); };
  return NamedSequence()
      .then("conv1", conv(in))
      .then("pool", Lambda([](const Tensor& x) { return max_pool2d(x); }))
      .then("norm1", BatchNorm(out))
      .then("act1", Lambda(gelu))
      .then("conv2", conv(out))
      .then("norm2", BatchNorm(out))
      .then("act2", Lambda(gelu));
}

std::unique_ptr<Module> build_cifarnet(const ModelCard& card) {
  require(std::min(card.format.height, card.format.width) >= 9, "cifarnet needs images of at least 9 pixels each way");
  Sequential groups;
  for (const auto& [in, out] : {std::pair{24, 64}, {64, 256}, {256, 256}}) groups.append(make_cifarnet_group(in, out));
  // Maxima are large and alike, so unscaled they would start the loss high.
  const auto largest = [](const Tensor& x) { return max_along(reshape(x, {x.size(0), -1, x.size(3)}), 1) * 0.125F; };
  return std::make_unique<NamedSequence>(NamedSequence()
                                             .then("stem", Conv2d(card.format.channels, 24, 2))
                                             .then("act", Lambda(gelu))
                                             .then("groups", std::move(groups))
                                             .then("pool", Lambda(largest))
                                             .then("head", Linear(256, std::ssize(card.classes), {.bias = false})));
}

}  // namespace

std::list<ModelEntry> cifarnet_entries() {
  return {{.name = "cifarnet",
           .build = build_cifarnet,
           .image_size = 32,
           .head = "head",
           .stem = "stem.weight",
           .benchmark = {32, 2000}}};
}

}  // namespace mezzo
