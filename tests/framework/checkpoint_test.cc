#include <random>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using Names = std::vector<std::string>;

struct Learner {
  explicit Learner(Device device, int64_t width = 3)
      : model(Conv2d(2, width, {1, 2}), BatchNorm(width)),
        adam((model.to(device), model), {.loss_scale = LossScaleOptions{.initial = 8}}) {}

  void step() {
    adam.backward(mean(sigmoid(model(random_normal({2, 2, 3, 2}).to(model.device())))));
    adam.step();
  }
  StateSnapshot state() const { return {model, adam}; }

  Sequential model;
  AdamW adam;
};

class Checkpoints : public OnDevice {
 protected:
  ScratchFolder folder;
  std::string path = folder.path("state.safetensors");
};
MEZZO_RUN_ON(Checkpoints, "cpu", "cuda");

TEST_P(Checkpoints, TheNextStepIsThatOfAnUnbrokenRun) {
  const ExecutionScope execution({.deterministic = true});
  Learner unbroken(device);
  for (int i = 0; i < 3; ++i) unbroken.step();
  Checkpoint saved(unbroken.model, unbroken.adam, {1, 0.1, false});
  saved.metadata["note"] = "café";
  saved.save(path);
  unbroken.step();

  Learner resumed(device);
  const Checkpoint loaded = Checkpoint::load(path);
  EXPECT_EQ(loaded.restore(resumed.model, resumed.adam).loss_before_epoch, 0.1);
  EXPECT_EQ(loaded.metadata.at("note"), "café");
  resumed.step();
  EXPECT_EQ(resumed.state().differences(unbroken.state()), Names());
}

TEST_P(Checkpoints, MovesToTheCpuAndBack) {
  Learner first(device);
  first.step();
  Learner on_cpu(Device::cpu());
  Learner back(device);
  Checkpoint(first.model, first.adam).restore(on_cpu.model, on_cpu.adam);
  Checkpoint(on_cpu.model, on_cpu.adam).restore(back.model, back.adam);
  EXPECT_EQ(on_cpu.state().differences(first.state()), Names());
  EXPECT_EQ(back.state().differences(first.state()), Names());
}

TEST_P(Checkpoints, AMismatchIsNamedAndChangesNothing) {
  Learner ours(device);
  const StateSnapshot before = ours.state();
  Learner wider(device, 4);
  Learner other(device);
  const Sgd sgd(other.model);
  EXPECT_TRUE(
      refuses([&] { Checkpoint(wider.model).restore(ours.model); }, {"0.weight", "[4, 2, 1, 2]", "[3, 2, 1, 2]"}));
  EXPECT_TRUE(
      refuses([&] { Checkpoint(other.model, sgd).restore(ours.model, ours.adam); }, {"0.weight", "sgd", "adamw"}));
  EXPECT_TRUE(refuses([&] { Checkpoint(other.model).restore(ours.model, ours.adam); }, {"weights alone"}));
  Checkpoint more(other.model);
  more.set("2.weight", Tensor::zeros({1}));
  EXPECT_TRUE(refuses([&] { more.restore(ours.model); }, {"2.weight"}));
  EXPECT_EQ(ours.state().differences(before), Names());
}

TEST(CheckpointFile, ConvolutionsAreInPyTorchsLayout) {
  const Conv2d conv(2, 1, {1, 3});
  conv.weight.copy_from(Tensor::from_values({0, 10, 1, 11, 2, 12}, {1, 1, 3, 2}));
  const Checkpoint checkpoint(conv);
  const StoredTensor& stored = checkpoint.tensors.at("weight");
  const auto* values = reinterpret_cast<const float*>(stored.bytes.data());
  EXPECT_EQ(stored.shape, (Shape{1, 2, 1, 3}));
  EXPECT_EQ(std::vector(values, values + 6), (std::vector<float>{0, 1, 2, 10, 11, 12}));
}

TEST(CheckpointFile, NoDamageGoesUnnoticed) {
  const ScratchFolder folder;
  const Learner learner(Device::cpu());
  Checkpoint(learner.model, learner.adam).save(folder.path("whole"));
  const Checkpoint whole = Checkpoint::load(folder.path("whole"));
  const std::string bytes = folder.read("whole");
  std::mt19937 random(5);
  for (int trial = 0; trial < 600; ++trial) {
    std::string damaged = bytes;
    const size_t at = random() % bytes.size();
    if (trial % 4 == 0) damaged.resize(at);
    if (trial % 4 == 1) damaged[at] = "0123456789-.e,:[]{}\""[random() % 20];
    if (trial % 4 >= 2) damaged[at] ^= 1 << random() % 8;
    try {
      const Checkpoint loaded = Checkpoint::load(folder.write("damaged", damaged));
      ASSERT_TRUE(loaded.tensors == whole.tensors && loaded.metadata == whole.metadata) << "trial " << trial;
    } catch (const InvalidInput& error) {
      ASSERT_TRUE(std::string(error.what()).starts_with(folder.path("damaged")));
    }
  }
}

TEST(CheckpointFile, NamesWhatItCannotRead) {
  const ScratchFolder folder;
  const auto load_header = [&](const std::string& header) {
    return [&, header] {
      const uint64_t size = header.size();
      Checkpoint::load(folder.write("file", std::string(reinterpret_cast<const char*>(&size), 8) + header));
    };
  };
  EXPECT_TRUE(refuses(load_header(R"({"__metadata__":{"mezzo.format_version":"4","mezzo.checksums":"{}"}})"),
                      {"version \"4\""}));
  EXPECT_TRUE(refuses(load_header(R"({"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}})"),
                      {"cut short"}));
  EXPECT_TRUE(
      refuses(load_header(R"({"a":{"dtype":"F32","shape":[4294967296,4294967296],"data_offsets":[0,0]}})"), {"shape"}));
  EXPECT_TRUE(refuses(load_header("{\"a\":" + std::string(100'000, '[')), {"nested"}));
  EXPECT_TRUE(
      refuses([&] { Checkpoint::load(folder.write("model.pth", "PK\3\4 and so on")); }, {"model.pth", "PyTorch"}));
  EXPECT_TRUE(refuses([&] { Checkpoint::load(folder.path()); }, {"a folder"}));
}

}  // namespace
}  // namespace mezzo
