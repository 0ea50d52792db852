// EfficientNet-B0 (Tan and Le, 2019).

#include "mezzo/models/mobile_blocks.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"

namespace mezzo {
namespace {

std::vector<std::vector<MobileBlock>> efficientnet_stages(int64_t in) {
  // Repeats, expansion, channels, filter, stride.
  constexpr int64_t kStages[][5] = {{1, 1, 16, 3, 1},  {2, 6, 24, 3, 2},  {2, 6, 40, 5, 2}, {3, 6, 80, 3, 2},
                                    {3, 6, 112, 5, 1}, {4, 6, 192, 5, 2}, {1, 6, 320, 3, 1}};
  std::vector<std::vector<MobileBlock>> stages;
  for (const auto& [repeats, expansion, out, filter, stride] : kStages) {
    stages.emplace_back();
    for (int64_t i = 0; i < repeats; ++i, in = out)
      stages.back().push_back({in * expansion, out, filter, i == 0 ? stride : 1, silu, in / 4});
  }
  return stages;
}

class EfficientNet : public Module {
 public:
  explicit EfficientNet(const ModelCard& card)
      : stem_(add("conv_stem", make_mobile_conv(card.format.channels, 32, 3, card.small_images ? 1 : 2))),
        stem_norm_(add("bn1", BatchNorm(32))),
        blocks_(add("blocks", make_mobile_stages(32, efficientnet_stages(32), {silu, sigmoid}, drop_path_of(card)))),
        last_(add("conv_head", make_mobile_conv(320, 1280))),
        last_norm_(add("bn2", BatchNorm(1280))),
        classifier_(add("classifier", Linear(1280, std::ssize(card.classes)))) {}

 private:
  Tensor forward(const Tensor& images) override {
    return classifier_(global_avg_pool(silu(last_norm_(last_(blocks_(silu(stem_norm_(stem_(images)))))))));
  }

  Module& stem_;
  Module& stem_norm_;
  Module& blocks_;
  Module& last_;
  Module& last_norm_;
  Module& classifier_;
};

}  // namespace

std::list<ModelEntry> efficientnet_entries() {
  return {mobile_entry("efficientnet_b0", "efficientnet_b0",
                       [](const ModelCard& card) { return std::make_unique<EfficientNet>(card); })};
}

}  // namespace mezzo
