#include <gmock/gmock.h>
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

MEZZO_DEVICE_SUITE(Runs);

Samples lines(int64_t count) {
  return {count, [](int64_t index, int64_t) {
            const auto x = static_cast<float>(index % 17) / 8 - 1;
            return Sample{Tensor::full({1}, x), Tensor::full({1}, 3 * x)};
          }};
}

TEST_P(Runs, AnyModuleStopsAndGoesOnExactly) {
  const ExecutionScope execution({.deterministic = true});
  const ScratchFolder folder;
  const auto run = [&](const std::string& name, int64_t stop_at,
                       const TrainOptions& options = {.epochs = 3, .batch_size = 8}) {
    manual_seed(4);
    Sequential model(Linear(1, 16), Dropout(0.1F), Linear(16, 1));
    model.to(device);
    AdamW optimizer(model, {.lr = 0.01F});
    TrainingRun({.folder = folder.path(name)})
        .train(model, optimizer, lines(64), lines(16), mse_loss, options,
               {.should_stop = [&] { return optimizer.status().steps >= stop_at; }});
    return StateSnapshot(model, optimizer);
  };
  const StateSnapshot whole = run("whole", 100);
  EXPECT_TRUE(refuses<Interrupted>([&] { run("cut", 9); }, {"interrupted"}));
  EXPECT_TRUE(refuses([&] { run("cut", 100, {.epochs = 3, .batch_size = 4}); }, {"8 samples to a step", "not 4"}));
  EXPECT_EQ(run("cut", 100).differences(whole), std::vector<std::string>());

  EXPECT_THAT(folder.read("cut/metrics.jsonl"), HasSubstr(R"("event":"epoch","epoch":3,"steps":24)"));
  EXPECT_EQ(Checkpoint::load(folder.path("cut/best.safetensors")).status().steps, 24);
  EXPECT_TRUE(std::ranges::any_of(std::filesystem::directory_iterator(folder.path("cut")), [](const auto& file) {
    return file.path().filename().string().starts_with("events.out.tfevents");
  }));
  EXPECT_TRUE(
      refuses([&] { TrainingRun({.folder = folder.path("cut"), .resume = false}); }, {"set resume", "another folder"}));
}

TEST_P(Runs, ARegisteredModelTrainsFromAConfigAndClassifiesFiles) {
  const std::string name = "colours_" + GetParam();
  register_model({.name = name,
                  .build =
                      [](const ModelCard& card) {
                        return std::make_unique<Sequential>(Lambda(global_avg_pool),
                                                            Linear(card.format.channels, std::ssize(card.classes)));
                      },
                  .head = "1"});
  EXPECT_TRUE(refuses([&] { register_model(model_entry(name)); }, {"another model"}));
  const ScratchFolder folder;
  for (uint32_t i = 0; i < 20; ++i)
    folder.write_image(std::string("data/") + (i % 2 == 0 ? "red/" : "blue/") + std::to_string(i) + ".png", 8, 8,
                       (i % 2 == 0 ? 0xF00000 : 0xF0) + (i << 8));
  const std::string config = "model: '" + name + "' device: '" + device.name() + "' data: '" + folder.path("data") +
                             "' out: '" + folder.path("run") + "'";
  EXPECT_EQ(ImageRun(RunConfig::parse(config)).train().validation.top1, 100);

  const TrainedModel trained(folder.path("run/last.safetensors"));
  const Classification found = trained.classify(folder.write_image("new.jpg", 20, 30, 0xE01010));
  EXPECT_EQ(std::pair(found.name, found.index), std::pair(std::string("red"), int64_t{1}));
  EXPECT_NEAR(found.probabilities[0] + found.probability, 1, 1e-6);
  EXPECT_EQ(trained.assess().evaluation.top1, 100);
  EXPECT_TRUE(refuses([&] { trained.classify(folder.write("broken.png", "no picture")); }, {"broken.png"}));
  trained.export_to(folder.path("model.onnx"));
  EXPECT_NE(folder.read("model.onnx").find("Gemm"), std::string::npos);
  EXPECT_TRUE(refuses([&] { ImageRun(RunConfig::parse(config + " seed: 5"), {.resume = true}); },
                      {"seed", "the config's init"}));
}

TEST_P(Runs, RestoringWhatFitsReportsTheRest) {
  Sequential source(Linear(2, 3), Linear(3, 4), LayerNorm(4));
  Sequential target(Linear(2, 3), Linear(3, 5, {.bias = false}), Sequential(), RmsNorm(5));
  target.to(device);
  const RestoreReport report = Checkpoint(source).restore_matching(target);
  EXPECT_THAT(report.missing, testing::ElementsAre("3.weight"));
  EXPECT_THAT(report.mismatched, testing::ElementsAre("1.weight"));
  EXPECT_THAT(report.left_over, testing::ElementsAre("1.bias", "2.bias", "2.weight"));
  EXPECT_TRUE(has_values(target.parameters()[0].tensor, source.parameters()[0].tensor.values()));
}

class FourAxes : public Module {
 public:
  Tensor table = add_parameter("table", random_normal({2, 3, 4, 5}));
  Conv2d& conv = add("conv", Conv2d(5, 2, {3, 4}));

 private:
  Tensor forward(const Tensor& x) override { return conv(x * table); }
};

TEST_P(Runs, FourAxesAloneMakeNoFilter) {
  const ScratchFolder folder;
  FourAxes model;
  model.to(device);
  AdamW optimizer(model);
  Checkpoint(model, optimizer).save(folder.path("file"));
  const Checkpoint file = Checkpoint::load(folder.path("file"));
  EXPECT_EQ(file.tensors.at("table").shape, Shape({2, 3, 4, 5}));
  EXPECT_EQ(file.tensors.at("run/moment2/table").shape, Shape({2, 3, 4, 5}));
  EXPECT_EQ(file.tensors.at("conv.weight").shape, Shape({2, 5, 3, 4}));
  std::vector<uint8_t> bytes(model.table.bytes());
  model.table.read_bytes(bytes.data());
  EXPECT_EQ(file.tensors.at("table").bytes, bytes);
  FourAxes other;
  file.restore(other);
  EXPECT_TRUE(has_values(other.table, model.table.values()));
  EXPECT_TRUE(has_values(other.conv.weight, model.conv.weight.values()));
}

}  // namespace
}  // namespace mezzo
