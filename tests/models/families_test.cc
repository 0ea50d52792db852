#include <gmock/gmock.h>

#include "mezzo/models.h"
#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Families);

struct Subject {
  Tensor loss() const { return next_token_loss((*model)(inputs), labels); }

  std::unique_ptr<Module> model;
  Tensor inputs;
  Tensor labels;
};

Subject make(const std::string& family, Device device, Precision precision = Precision::kFp16) {
  manual_seed(1);
  Subject subject{{}, random_normal({4, 16, 16, 3}).to(device), Tensor::from_labels({0, 1, 2, 1}, device)};
  if (family == "vit") subject.model = std::make_unique<Vit>(VitOptions{3, 3, 16, 2, 32, 2, 2});
  if (family == "convnext") subject.model = std::make_unique<ConvNext>(ConvNextOptions{3, 3, 2, 8, {1, 2, 1, 1}});
  if (family == "gpt2") {
    subject.model = std::make_unique<Gpt2>(Gpt2Options{301, 80, 32, 2, 2});
    subject.inputs = random_uniform({2, 70}, 0, 301).to(DType::kInt32).to(device);
    subject.labels = random_uniform({2, 70}, 0, 301).to(DType::kInt32).to(device);
  }
  if (family == "own") {
    const auto block = [] {
      return Sequential(Conv2d(8, 8, 3, {.padding = 1}), BatchNorm(8), Lambda(silu), Dropout(0.2F), LayerNorm(8));
    };
    subject.model = std::make_unique<Sequential>(Conv2d(3, 8, 1), block(), block(), Dropout(0.1F),
                                                 Lambda(global_avg_pool), Linear(8, 3));
  }
  subject.model->to(device, precision);
  for (const auto& [name, parameter] : subject.model->parameters()) {
    if (name.ends_with("gamma")) parameter.fill(0.5F);
  }
  return subject;
}

TEST_P(Families, EachGradientIsThatOfTheUnfusedPathInFp32) {
  for (const std::string family : {"vit", "convnext", "gpt2"}) {
    const auto gradients = [&](Precision precision, const ExecutionOptions& options) {
      const ExecutionScope execution(options);
      const Subject subject = make(family, device, precision);
      backward(subject.loss() * 256);
      std::map<std::string, std::vector<float>> all;
      for (const auto& [name, parameter] : subject.model->parameters()) all[name] = grad(parameter).values();
      return all;
    };
    const auto fused = gradients(Precision::kFp16, {.deterministic = true, .recompute_above = 0, .recompute_from = 0});
    for (const auto& [name, exact] : gradients(Precision::kFp32, {.deterministic = true, .fuse = false}))
      EXPECT_TRUE(is_close_overall(fused.at(name), exact, 0.02)) << family << " " << name;
  }
}

TEST_P(Families, RecomputingChangesNothingButTheMemory) {
  const ExecutionScope execution({.deterministic = true, .recompute_from = 0});
  for (const auto& [family, blocks] : {std::pair{"vit", 2}, {"convnext", 5}, {"gpt2", 2}, {"own", 2}}) {
    SCOPED_TRACE(family);
    const auto train = [&](bool recomputes) {
      const Subject subject = make(family, device);
      if (recomputes) {
        EXPECT_EQ(recompute_blocks(*subject.model), blocks);
      }
      Sgd sgd(*subject.model, {.lr = 0.01F, .loss_scale = LossScaleOptions::fixed(64)});
      int64_t kept = 0;
      CapturedStep step(device, [&] {
        const int64_t before = memory_use(device).current;
        const Tensor loss = subject.loss();
        kept = memory_use(device).current - before;
        sgd.backward(loss);
        sgd.step();
      });
      for (int i = 0; i < 4; ++i) step();
      EXPECT_EQ(sgd.status().updates(), 4);
      return std::tuple(Checkpoint(*subject.model), sgd.status().loss_total, kept);
    };
    const auto [expected, expected_loss, all] = train(false);
    const auto [actual, loss, fewer] = train(true);
    EXPECT_LT(fewer, all);
    EXPECT_NEAR(loss, expected_loss, 1e-4 * expected_loss);
    for (const auto& [name, tensor] : expected.tensors) {
      if (tensor.dtype == "F32") {
        EXPECT_TRUE(is_close_overall(actual.get(name).values(), expected.get(name).values(), 2e-3)) << name;
      }
    }
  }
}

TEST_P(Families, AnOverflowBeforeAFusedGeluIsSeenAndBlamed) {
  const ExecutionScope execution({.deterministic = true, .recompute_above = 0, .recompute_from = 0});
  for (const auto& [family, layer] :
       {std::pair{"vit", "blocks.1.mlp.fc1"}, {"convnext", "stages.1.blocks.0.mlp.fc1"}, {"gpt2", "h.0.mlp.c_fc"}}) {
    SCOPED_TRACE(family);
    const Subject subject = make(family, device);
    recompute_blocks(*subject.model);
    // Its GELU would make 0 of the -inf.
    const std::vector<NamedTensor> own = subject.model->layer(layer).parameters();
    own[0].tensor.copy_from(own[0].tensor.detach() * 1e5F);
    own[1].tensor.fill(-60'000);
    Sgd sgd(*subject.model, {.loss_scale = LossScaleOptions::fixed(1)});
    EXPECT_TRUE(skips_cleanly(*subject.model, sgd, [&] {
      sgd.backward(subject.loss());
      sgd.step();
    }));
    EXPECT_EQ(sgd.status().overflow, Overflow::kForward);
    EXPECT_THAT(find_blame(*subject.model, [&] { return subject.loss(); }),
                testing::Optional(testing::Field(&Blame::layer, layer)));
  }
}

TEST(Registry, StatesTheRightSizes) {
  EXPECT_EQ(model_entry("gpt2").parameters, 124'439'808);
  EXPECT_EQ(model_entry("gpt2_large").parameters, 774'030'080);
  EXPECT_EQ(model_entry("vit_base").parameters, 86'567'656);
  EXPECT_EQ(model_entry("vit_tiny").parameters,
            model_entry("vit_tiny").build(usual_card("vit_tiny", 224))->parameter_count());
}

TEST_P(Families, CifarnetsStemStartsByWhitening) {
  manual_seed(3);
  // The channels, and each pixel's neighbours, have much in common. The weakest component still dwarfs the epsilon.
  const Tensor images =
      (random_normal({64, 12, 12, 3}) + random_normal({64, 12, 12, 1}) + random_normal({64, 1, 1, 3})) * 4;
  const std::unique_ptr<Module> model = model_entry("cifarnet").build(usual_card("cifarnet", 12));
  model->to(device, Precision::kFp32);
  model_entry("cifarnet").start_from_images(*model, images);
  const Tensor patches = reshape(model->layer("stem")(images.to(device)) - 0.75F, {-1, 24});
  std::vector<double> expected(size_t{24} * 24);
  for (size_t i = 0; i < 24; ++i) {
    expected[i * 24 + i] = 1;
    expected[i * 24 + (i + 12) % 24] = -1;
  }
  const Tensor covariance = matmul(transpose(patches, 0, 1), patches) / static_cast<float>(patches.size(0));
  EXPECT_TRUE(is_close(covariance.values(), expected, 1e-3));
}

TEST_P(Families, NetworksOfTheRegistryFuseWithoutChangingTheirGradients) {
  for (const char* name : {"efficientnet_b0", "mobilenetv3_large", "cifarnet", "resnet8"}) {
    const auto gradients = [&](bool fuse) {
      const ExecutionScope execution({.deterministic = true, .fuse = fuse});
      manual_seed(2);
      ModelCard card = usual_card(name, 16);
      card.options["drop_path"] = 0.3;
      Subject subject{model_entry(name).build(card), random_normal({6, 16, 16, 3}).to(device),
                      Tensor::from_labels({0, 1, 2, 3, 4, 5}, device)};
      subject.model->to(device, Precision::kFp32);
      backward(subject.loss());
      return subject;
    };
    const Subject fused = gradients(true);
    const Subject apart = gradients(false);
    const std::vector<NamedTensor> expected = apart.model->parameters();
    for (size_t i = 0; const auto& [parameter, tensor] : fused.model->parameters()) {
      const Tensor& other = expected[i++].tensor;
      // A shift that another batch norm follows has no gradient but rounding.
      if (tensor.rank() > 1) {
        EXPECT_TRUE(is_close_overall(grad(tensor).values(), grad(other).values(), 0.01)) << name << parameter;
      }
    }
  }
}

}  // namespace
}  // namespace mezzo
