// MobileNetV3-Large (Howard et al., 2019).

#include "mezzo/models/blocks.h"
#include "mezzo/models/mobile_blocks.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

Sequential make_mobilenet_blocks(float drop_path) {
  Sequential stages = make_mobile_stages(
      16,
      {{{16, 16, 3, 1, relu}},
       {{64, 24, 3, 2, relu}, {72, 24, 3, 1, relu}},
       {{72, 40, 5, 2, relu, 24}, {120, 40, 5, 1, relu, 32}, {120, 40, 5, 1, relu, 32}},
       {{240, 80, 3, 2, hard_swish},
        {200, 80, 3, 1, hard_swish},
        {184, 80, 3, 1, hard_swish},
        {184, 80, 3, 1, hard_swish}},
       {{480, 112, 3, 1, hard_swish, 120}, {672, 112, 3, 1, hard_swish, 168}},
       {{672, 160, 5, 2, hard_swish, 168}, {960, 160, 5, 1, hard_swish, 240}, {960, 160, 5, 1, hard_swish, 240}}},
      {relu, hard_sigmoid}, drop_path);
  stages.append(Sequential(NamedSequence()
                               .then("conv", make_mobile_conv(160, 960))
                               .then("bn1", BatchNorm(960))
                               .then("act", Lambda(hard_swish))));
  return stages;
}

class MobileNetV3 : public Module {
 public:
  explicit MobileNetV3(const ModelCard& card)
      : stem_(add("conv_stem", make_mobile_conv(card.format.channels, 16, 3, card.small_images ? 1 : 2))),
        stem_norm_(add("bn1", BatchNorm(16))),
        blocks_(add("blocks", make_mobilenet_blocks(drop_path_of(card)))),
        last_(add("conv_head", Conv2d(960, 1280, 1))),
        classifier_(add("classifier", Linear(1280, std::ssize(card.classes)))) {}

 private:
  Tensor forward(const Tensor& images) override {
    const Tensor means = global_avg_pool(blocks_(hard_swish(stem_norm_(stem_(images)))));
    return classifier_(reshape(hard_swish(last_(reshape(means, {-1, 1, 1, 960}))), {-1, 1280}));
  }

  Module& stem_;
  Module& stem_norm_;
  Module& blocks_;
  Module& last_;
  Module& classifier_;
};

}  // namespace

std::list<ModelEntry> mobilenet_entries() {
  return {mobile_entry("mobilenetv3_large", "mobilenetv3_large_100",
                       [](const ModelCard& card) { return std::make_unique<MobileNetV3>(card); })};
}

}  // namespace mezzo
