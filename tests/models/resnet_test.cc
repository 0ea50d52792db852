#include <map>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

TEST(ResNetStructure, HasThePublishedParameterCounts) {
  const std::map<std::string, int64_t> torchvision = {
      {"resnet18", 11'689'512}, {"resnet34", 21'797'672}, {"resnet50", 25'557'032}, {"resnet101", 44'549'160}};
  for (const auto& [name, count] : torchvision) EXPECT_EQ(ResNet(name).parameter_count(), count) << name;
  EXPECT_EQ(ResNet("resnet18", {.classes = 10, .small_images = true}).parameter_count(), 11'173'962);
  // One more block in each stage has 97,216 parameters.
  for (const int depth : {8, 20, 32, 56, 110}) {
    EXPECT_EQ(ResNet("resnet" + std::to_string(depth), {.classes = 10}).parameter_count(),
              272'474 + (depth - 20) / 6 * 97'216);
  }
}

TEST(ResNetStructure, UsesTorchvisionsNames) {
  ResNet model("resnet50");
  std::map<std::string, Shape> shapes;
  for (const auto& [name, tensor] : model.parameters()) shapes[name] = tensor.shape();
  EXPECT_EQ(shapes["conv1.weight"], (Shape{64, 7, 7, 3}));
  EXPECT_EQ(shapes["layer2.0.conv2.weight"], (Shape{128, 3, 3, 128}));
  EXPECT_EQ(shapes["layer4.0.downsample.1.bias"], Shape{2048});
  EXPECT_EQ(shapes["fc.weight"], (Shape{1000, 2048}));
  EXPECT_EQ(model.buffers().back().name, "layer4.2.bn3.running_var");
  EXPECT_EQ(model.layer("layer3.5.bn2").path(), "layer3.5.bn2");
  EXPECT_TRUE(refuses([&] { model.layer("layer3.6"); }, {"layer3.6", "layer3.5"}));
  EXPECT_TRUE(refuses([] { ResNet("resnet9"); }, {"resnet9", "resnet8"}));
}

MEZZO_DEVICE_SUITE(Training);

Tensor loss_of(const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); }

Dataset small_sample() {
  Dataset data = sample_dataset({.image_size = 12});
  for (ImageSet* images : {&data.train, &data.validation}) {
    images->labels.resize(images == &data.train ? 640 : 150);
    images->pixels.resize(images->size() * images->image_bytes());
  }
  return data;
}

TEST_P(Training, ReplayIsBitIdenticalToEager) {
  const ExecutionScope execution({.deterministic = true});
  const Dataset data = small_sample();
  const auto run = [&](bool captured) {
    manual_seed(2);
    ResNet model("resnet8", {.classes = 10, .in_channels = 1});
    model.to(device);
    // The first steps overflow.
    Sgd sgd(
        model,
        {.momentum = 0.9F, .schedule = {Decay::kCosine, 2, 12}, .loss_scale = LossScaleOptions{.initial = 0x1p21F}});
    Loader loader(data.train, device, {.batch_size = 8, .augment = true});
    const std::function<void()> step = [&] {
      const Batch batch = loader.next();
      sgd.backward(loss_of(model(batch.images), batch.labels));
      sgd.step();
    };
    const std::function<void()> chosen = captured ? CapturedStep(device, step) : step;
    for (int i = 0; i < 12; ++i) {
      chosen();
      // Other work between replays must not disturb the graph's memory.
      model.eval();
      model(Tensor::zeros({1 + i % 2, 12, 12, 1}, DType::kFloat32, device));
      model.train();
    }
    EXPECT_GT(sgd.status().skipped_steps, 0);
    EXPECT_GT(sgd.status().updates(), 3);
    return StateSnapshot(model, sgd);
  };
  EXPECT_EQ(run(true).differences(run(false)), std::vector<std::string>());
}

TEST_P(Training, ABottleneckNetworkFusesWithoutChangingItsResult) {
  const auto logits_and_gradient = [&](const ExecutionOptions& options) {
    manual_seed(2);
    const ExecutionScope execution(options);
    ResNet model("resnet50", {.classes = 5});
    model.to(device, Precision::kFp32);
    const Tensor logits = model(random_normal({4, 33, 33, 3}).to(device));
    backward(loss_of(logits, Tensor::from_labels({0, 1, 2, 3}, device)));
    return std::pair(logits.values(), grad(model.parameters().front().tensor).values());
  };
  const auto [logits, gradient] =
      logits_and_gradient({.deterministic = true, .recompute_above = 0, .recompute_from = 0});
  const auto [plain_logits, plain_gradient] = logits_and_gradient({.deterministic = true, .fuse = false});
  EXPECT_TRUE(is_close_overall(logits, plain_logits, 1e-5));
  EXPECT_TRUE(is_close_overall(gradient, plain_gradient, 1e-5));
}

TEST_P(Training, LearnsTheSample) {
  const Dataset data = small_sample();
  ResNet model("resnet8", {.classes = 10, .in_channels = 1});
  model.to(device);
  const TrainOptions options{.epochs = 4, .max_steps = 70, .batch_size = 16, .accumulate = 2, .augment = false};
  Sgd sgd(model, {.momentum = 0.9F, .schedule = {Decay::kLinear, 10, planned_steps(data, options)}});
  std::vector<int64_t> epoch_ends;
  const Progress end = train(model, sgd, data, loss_of, options,
                             {.on_epoch = [&](const Progress& at) { epoch_ends.push_back(at.status.steps); }});
  EXPECT_EQ(epoch_ends, (Shape{20, 40, 60, 70}));
  EXPECT_EQ(end.validation.images, 150);
  EXPECT_GT(end.validation.top1, 55);
}

}  // namespace

}  // namespace mezzo
