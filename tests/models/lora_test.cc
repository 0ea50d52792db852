#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/onnx_builder.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/tests/support/tiny_llama.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Lora);

Llama seeded_llama(uint64_t seed = 1) {
  manual_seed(seed);
  Llama model(tiny_llama(LlamaOptions::Family::kQwen3));
  enlarge_weights(model);
  return model;
}

void take_lora_steps(Llama& model, Optimizer& optimizer, int count) {
  const Tensor ids = token_rows(2, 6, model.device());
  CapturedStep step(model.device(), [&] {
    optimizer.backward(model.loss(ids, ids));
    optimizer.step();
  });
  for (int i = 0; i < count; ++i) step();
}

TEST_P(Lora, OnlyTheAdaptersTrainAndTheyMergeAndLoad) {
  const ScratchFolder scratch;
  const Tensor ids = token_rows(2, 6, {});
  Llama model = seeded_llama();
  const Checkpoint base(model);
  const Tensor before = model(ids);
  EXPECT_EQ(add_lora(model, {.rank = 2, .alpha = 6}).size(), 14);
  model.to(device, Precision::kFp32);
  EXPECT_TRUE(is_close(model(ids.to(device)), before, 1e-4));
  model.layer("lm_head").unfreeze();
  AdamW optimizer(model, {.lr = 0.01F});
  take_lora_steps(model, optimizer, 4);
  for (const auto& [name, stored] : Checkpoint(model).tensors)
    EXPECT_EQ(base.tensors.contains(name) && base.tensors.at(name) == stored,
              name.find("lora_") == std::string::npos && name != "lm_head.weight")
        << name;
  const Tensor after = model(ids.to(device));
  EXPECT_FALSE(is_close(after, before, 0.01));

  model.save(scratch.path("merged"));
  EXPECT_TRUE(is_close(Llama::load(scratch.path("merged"))(ids), after, 1e-4));
  save_lora(model, scratch.path("adapter"), "hf:owner/name");
  EXPECT_THAT(scratch.read("adapter/adapter_config.json"), testing::HasSubstr(R"("owner/name")"));
  Llama other = seeded_llama();
  load_lora(other, scratch.path("adapter"));
  EXPECT_TRUE(is_close(other(ids), after, 1e-4));
  Sequential unlike(Linear(2, 2));
  EXPECT_TRUE(refuses([&] { load_lora(unlike, scratch.path("adapter")); }, {"fits no layer"}));
  scratch.write("adapter/adapter_config.json", R"({"r": 2, "use_dora": true})");
  EXPECT_TRUE(refuses([&] { load_lora(unlike, scratch.path("adapter")); }, {"use_dora"}));
}

TEST_P(Lora, ACheckpointLeavesTheBaseOutAndNoticesAnother) {
  const ScratchFolder scratch;
  const auto adapted = [&](uint64_t seed) {
    Llama model = seeded_llama(seed);
    add_lora(model, {.rank = 2, .dropout = 0.25F, .targets = {"q_proj", "layers.1.mlp.down_proj"}});
    model.to(device);
    recompute_blocks(model);
    return model;
  };
  const AdamWOptions options{.lr = 0.01F, .loss_scale = LossScaleOptions{.initial = 8}};
  Llama model = adapted(1);
  AdamW optimizer(model, options);
  take_lora_steps(model, optimizer, 3);
  Checkpoint(model, optimizer).save(scratch.path("run"));
  const Checkpoint saved = Checkpoint::load(scratch.path("run"));
  EXPECT_EQ(std::ranges::count_if(saved.tensors, [](const auto& entry) { return !entry.first.starts_with("run/"); }),
            6);

  Llama resumed = adapted(1);
  AdamW of_resumed(resumed, options);
  saved.restore(resumed, of_resumed);
  take_lora_steps(model, optimizer, 2);
  take_lora_steps(resumed, of_resumed, 2);
  EXPECT_EQ(optimizer.status().updates(), 5);
  EXPECT_EQ(Checkpoint(resumed).tensors, Checkpoint(model).tensors);

  Llama stranger = adapted(2);
  EXPECT_TRUE(refuses([&] { saved.restore(stranger); }, {"other base weights", "model.embed_tokens.weight"}));
  // A weight that has changed since is in no other file.
  dynamic_cast<RmsNorm&>(model.layer("model.norm")).weight.fill(2);
  EXPECT_TRUE(Checkpoint(model, optimizer).tensors.contains("model.norm.weight"));
}

TEST_P(Lora, AnImportedModelTakesAdaptersWhicheverWayItsMatricesLie) {
  const ScratchFolder scratch;
  OnnxBuilder net;
  const std::string hidden = net.node("Tanh", {net.linear("first", net.input("x", {-1, 4}), 4, 6)});
  net.layer = "turned";
  const std::string turned = net.node("Gemm", {hidden, net.parameter("turned.weight", {6, 3})});
  net.layer = "shared";
  const std::string shared = net.parameter("shared.weight", {3, 3});
  net.output(net.node("Add", {net.node("MatMul", {turned, shared}), net.node("ReduceSum", {shared})}), {-1, 3});
  OnnxModel model(net.write(scratch.path("net.onnx")));
  EXPECT_THAT(add_lora(model, {.rank = 2}), testing::ElementsAre("first", "turned"));
  model.to(device, Precision::kFp32);
  const Tensor x = random_normal({5, 4});
  const Tensor before = model(x.to(device));
  Sgd optimizer(model, {.lr = 0.1F});
  for (int i = 0; i < 3; ++i) optimizer.backward(mean(pow(model(x.to(device)), 2))), optimizer.step();
  const Tensor after = model(x.to(device));
  EXPECT_FALSE(is_close(after, before, 0.01));
  model.save(scratch.path("merged.onnx"));
  OnnxModel merged(scratch.path("merged.onnx"));
  OnnxModel plain(scratch.path("net.onnx"));
  plain.load_state_dict(model.state_dict());
  for (OnnxModel* each : {&merged, &plain}) {
    each->to(device, Precision::kFp32);
    EXPECT_TRUE(is_close((*each)(x.to(device)), after, 1e-4));
  }
}

TEST(LoraErrors, ChangeNothing) {
  Llama model(tiny_llama());
  EXPECT_TRUE(refuses([&] { add_lora(model, {.targets = {"q_proj", "proj"}}); }, {R"("proj")", "down_proj"}));
  EXPECT_TRUE(refuses([&] { add_lora(model, {.targets = {"lm_head"}}); }, {"lm_head is tied"}));
  EXPECT_TRUE(refuses([&] { add_lora(model, {.rank = 0}); }, {"rank"}));
  EXPECT_TRUE(refuses([&] { save_lora(model, "unused"); }, {"no adapters"}));
  EXPECT_FALSE(model.is_frozen());
  model.to(Device::cpu());
  EXPECT_TRUE(refuses([&] { add_lora(model); }, {"before to()"}));
}

}  // namespace
}  // namespace mezzo
