#include <gmock/gmock.h>

#include "mezzo/framework/numerics/promotion.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Range);

// The larger sizes of a family are left to $MEZZO_ALL_MODELS, for their time.
TEST_P(Range, TheRegistrysModelsPromoteNothing) {
  std::vector<std::string> names = {"resnet20",      "resnet50",        "cifarnet",         "vit_tiny",
                                    "convnext_tiny", "efficientnet_b0", "mobilenetv3_large"};
  if (std::getenv("MEZZO_ALL_MODELS") != nullptr) names = model_names();
  for (const std::string& name : names) {
    const ModelEntry& entry = model_entry(name);
    const std::unique_ptr<Module> model = entry.build(usual_card(name, entry.image_size <= 32 ? 32 : 64));
    model->to(device, name == "vit_tiny" && supports(device, Precision::kFp8) ? Precision::kFp8 : Precision::kFp16);
    const int64_t side = entry.image_size <= 32 ? 32 : 64;
    const Tensor inputs = entry.context > 0 ? randint(0, 1000, {4, 16}, device) : randn({4, side, side, 3}, device);
    const Tensor labels = randint(0, 10, {entry.context > 0 ? 64 : 4}, device);
    const BatchLoss loss = [&] { return cross_entropy(reshape((*model)(inputs), {labels.numel(), -1}), labels); };
    StepModels models = StepModels::of(*model, "the test");
    EXPECT_THAT(promote_underflowing(models, loss, LossScaleOptions().cap, 1), testing::Optional(testing::IsEmpty()))
        << name;
  }
}

}  // namespace
}  // namespace mezzo
