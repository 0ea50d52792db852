#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "mezzo/framework/runtime/util/text.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

class Published : public testing::Test {
 protected:
  static Checkpoint weights_of(const std::string& model, int64_t side = 224) {
    ModelCard card = usual_card(model, side);
    card.small_images = false;
    card.classes.resize(2);
    return Checkpoint(*build_blank(card));
  }

  // As another library writes it.
  std::string save(const Checkpoint& weights, const std::string& config = "") const {
    write_safetensors(folder.path("model.safetensors"), weights.tensors, {});
    if (!config.empty()) folder.write("config.json", config);
    return folder.path();
  }

  static Checkpoint renamed(Checkpoint weights, const std::vector<std::pair<std::string, std::string>>& renames) {
    for (auto& [given, tensor] : std::exchange(weights.tensors, {})) {
      std::string name = "^" + given;
      for (const auto& [from, to] : renames) name = replaced(name, from, to);
      weights.tensors[replaced(name, "^", "")] = std::move(tensor);
    }
    return weights;
  }

  ScratchFolder folder;
};

TEST_F(Published, AreRecognisedBehindWrappersAndHaveTimmsSizes) {
  for (const auto& [name, parameters] : std::map<std::string, int64_t>{{"resnet152", 60'192'808},
                                                                       {"resnet50d", 25'576'264},
                                                                       {"resnext50_32x4d", 25'028'904},
                                                                       {"wide_resnet50_2", 68'883'240},
                                                                       {"efficientnet_b0", 5'288'548},
                                                                       {"mobilenetv3_large", 5'483'032}}) {
    const std::unique_ptr<Module> model = build_blank(usual_card(name, 224));
    EXPECT_EQ(model->parameter_count(), parameters) << name;
    if (parameters > 30'000'000) continue;
    EXPECT_EQ(PretrainedWeights::load(save(renamed(Checkpoint(*model), {{"^", "model._orig_mod.module."}}))).card.model,
              name);
  }
}

TEST_F(Published, BringTheirPreprocessingAndClasses) {
  const ModelCard card =
      PretrainedWeights::load(
          save(weights_of("resnet18"), R"({"architecture": "resnet18", "label_names": ["b", "a"], "global_pool": null,
      "pretrained_cfg": {"input_size": [3, 160, 160], "interpolation": "bicubic", "crop_pct": 0.95, "mean": [0, 0.5, 1], "std": [1, 1, 2]}})"))
          .card;
  EXPECT_EQ(card.format, (ImageFormat{160, 160, 3, true, {0.95, Interpolation::kBicubic}}));
  EXPECT_THAT(card.statistics.mean, testing::ElementsAre(0, 127.5, 255));
  EXPECT_THAT(card.classes, testing::ElementsAre("b", "a"));
  Checkpoint stored = weights_of("resnet8");
  card.attach_to(stored);
  EXPECT_EQ(ModelCard::stored_in(stored)->format, card.format);
}

TEST_F(Published, GiveASigmoidForSeveralLabelsOrOneLogit) {
  const auto probabilities = [&](const std::vector<float>& logits, const std::string& more) {
    Checkpoint weights = weights_of("resnet18");
    weights.set("fc.weight", Tensor::zeros({std::ssize(logits), 512}));
    weights.set("fc.bias", Tensor::from_values(logits, {std::ssize(logits)}));
    save(weights, R"({"architecture": "resnet18", "input_size": [3, 8, 8])" + more + "}");
    return TrainedModel(folder.path()).classify(folder.write_image("a.png", 9, 9, 0)).probabilities;
  };
  EXPECT_TRUE(is_close(probabilities({3, 3, -3}, R"(, "problem_type": "multi_label_classification")"),
                       {0.9526, 0.9526, 0.0474}, 1e-3));
  EXPECT_TRUE(is_close(probabilities({-3}, ""), {0.0474}, 1e-3));
  EXPECT_TRUE(refuses([&] { probabilities({-3}, R"(, "problem_type": "regression")"); }, {"no classes"}));
}

TEST_F(Published, ComeInShardsAndInATimmWrapper) {
  const Checkpoint weights = renamed(weights_of("resnet18"), {{"^", "timm_model."}});
  std::map<std::string, std::map<std::string, StoredTensor>> shards;
  nlohmann::json index;
  for (const auto& [name, tensor] : weights.tensors)
    shards[index["weight_map"][name] = name < "timm_model.layer3" ? "a.safetensors" : "b.safetensors"][name] = tensor;
  for (const auto& [name, tensors] : shards) write_safetensors(folder.path(name), tensors, {});
  folder.write("model.safetensors.index.json", index.dump());
  folder.write("config.json",
               R"({"architecture": "resnet18", "model_type": "timm_wrapper", "model_args": {"global_pool": "avg"},
      "pretrained_cfg": {"crop_mode": "border", "crop_pct": 1, "interpolation": "lanczos", "mean": [0, 0.2, 1]}})");
  const PretrainedWeights loaded = PretrainedWeights::load(folder.path());
  EXPECT_EQ(loaded.weights.tensors.size(), weights.tensors.size());
  EXPECT_EQ(loaded.card.format.resizing, (Resizing{1, Interpolation::kLanczos, Fit::kPad, true, {0, 51, 255}}));
  std::filesystem::remove(folder.path("b.safetensors"));
  EXPECT_TRUE(refuses([&] { PretrainedWeights::load(folder.path()); }, {"b.safetensors", "not there"}));
}

TEST_F(Published, VitsPoolAsTheirHeadsExpect) {
  // Blocks of zeros pass the positions on: the class token's has a 1 in front, and the one patch's a 1 second.
  Checkpoint weights = weights_of("vit_tiny", 16);
  std::vector<float> positions(size_t{2} * 192);
  positions[0] = positions[193] = 1;
  weights.set("pos_embed", Tensor::from_values(positions, {1, 2, 192}));
  const auto largest_features = [&](const Checkpoint& saved) {
    std::vector<int64_t> places;
    TrainedModel(save(saved), RunConfig::parse("device: 'cpu'"))
        .classify({folder.write_image("a.png", 9, 9, 0)},
                  [&](const Classification& result) {
                    for (int64_t i = 0; i < std::ssize(result.features); ++i) {
                      if (result.features[i] > 1) places.push_back(i);
                    }
                  },
                  {.features = true});
    return places;
  };
  EXPECT_THAT(largest_features(weights), testing::ElementsAre(0));
  EXPECT_THAT(largest_features(renamed(weights, {{"^norm.", "fc_norm."}})), testing::ElementsAre(1));
  weights.set("head.weight", Tensor::zeros({2, 384}));
  EXPECT_THAT(largest_features(weights), testing::ElementsAre(0, 193));
}

TEST_F(Published, ProcessorsHaveTheirOwnDefaultsAndNoStepIsIgnored) {
  save(weights_of("resnet18"), R"({"model_type": "resnet"})");
  const auto card_with = [&](const std::string& processor) {
    folder.write("preprocessor_config.json", processor);
    return PretrainedWeights::load(folder.path()).card;
  };
  const ModelCard card = card_with(R"({"size": {"shortest_edge": 224}})");
  EXPECT_EQ(card.format.resizing, (Resizing{0.875, Interpolation::kBicubic}));
  EXPECT_THAT(card.statistics.mean, testing::Each(127.5));
  for (const auto& [processor, cause] :
       {std::pair{R"({"do_flip_channel_order": true})", "do_flip_channel_order"},
        {R"({"resample": 5})", "hamming"},
        {R"({"image_processor_type": "MobileViTImageProcessor"})", "MobileViT"},
        {R"({"image_processor_type": "BitImageProcessor", "do_center_crop": false})", "no crop"}})
    EXPECT_TRUE(refuses([&] { card_with(processor); }, {cause}));
}

TEST_F(Published, ThatOnlyLookLikeAModelAreRefused) {
  save(weights_of("resnet18"));
  for (const auto& [config, cause] :
       {std::pair{R"({"architecture": "resnetblur18"})", "resnetblur18"},
        {R"({"architecture": "resnet18", "global_pool": "max"})", "global_pool"},
        {R"({"architecture": "resnet18", "model_args": {"output_stride": 8}})", "output_stride"},
        {R"({"model_type": "resnet", "hidden_act": "silu"})", "hidden_act"},
        {R"({"architecture": "resnet18", "crop_mode": "corner"})", "crop_mode"},
        {R"({"architecture": 5})", "config"},
        {"{", "config.json"}}) {
    folder.write("config.json", config);
    EXPECT_TRUE(refuses([&] { PretrainedWeights::load(folder.path("model.safetensors")); }, {cause}));
  }
  EXPECT_TRUE(refuses([&] { PretrainedWeights::load(folder.write("it's.pth", "PK\3\4 and so on")); },
                      {"python -c", R"(it'\''s.pth')", R"(it'\''s.safetensors')"}));
}

TEST_F(Published, OfTransformersAreRenamedAndAVitTakesAnotherSize) {
  Checkpoint theirs =
      renamed(weights_of("vit_tiny", 48), {{"^patch_embed.proj", "embeddings.patch_embeddings.projection"},
                                           {"^cls", "embeddings.cls"},
                                           {"^pos_embed", "embeddings.position_embeddings"},
                                           {"^blocks", "encoder.layer"},
                                           {"attn.proj", "attention.output.dense"},
                                           {"mlp.fc1", "intermediate.dense"},
                                           {"mlp.fc2", "output.dense"},
                                           {"norm1", "layernorm_before"},
                                           {"norm2", "layernorm_after"},
                                           {"^norm", "layernorm"},
                                           {"^head", "pooler.dense"}});
  for (const auto& [name, tensor] : std::map(theirs.tensors)) {
    if (name.find("attn.qkv") == std::string::npos) continue;
    Shape shape = tensor.shape;
    shape[0] /= 3;
    for (const auto& [part, value] : {std::pair{"query", 1}, {"key", 2}, {"value", 3}})
      theirs.set(replaced(name, "attn.qkv", std::string("attention.attention.") + part), Tensor::full(shape, value));
    theirs.tensors.erase(name);
  }
  theirs.set("embeddings.position_embeddings",
             expand(Tensor::from_values({7, 0, 1, 2, 0, 1, 2, 0, 1, 2}, {1, 10, 1}), {1, 10, 192}));
  folder.write(
      "preprocessor_config.json",
      R"({"size": {"shortest_edge": 40}, "do_center_crop": true, "crop_size": {"height": 32, "width": 32}, "resample": 3})");
  const TrainedModel trained(save(theirs, R"({"model_type": "vit", "num_attention_heads": 3})"),
                             RunConfig::parse(R"(device: "cpu")"));

  EXPECT_EQ(trained.card().format, (ImageFormat{32, 32, 3, true, {0.8, Interpolation::kBicubic}}));
  const Checkpoint ours(trained.model());
  EXPECT_TRUE(has_values(mean_along(reshape(ours.get("blocks.11.attn.qkv.bias"), {3, -1}), 1), {1, 2, 3}));
  // As torch.nn.functional.interpolate() gives them.
  EXPECT_TRUE(is_close(select(ours.get("pos_embed"), 2, 0).values(),
                       {7, 0.19140625, 1.80859375, 0.19140625, 1.80859375}, 1e-6));
  const std::string picture = folder.write_image("a.png", 9, 9, 0);
  EXPECT_TRUE(refuses([&] { trained.classify(picture); }, {"no head"}));
  size_t features = 0;
  trained.classify({picture}, [&](const Classification& result) { features = result.features.size(); },
                   {.features = true});
  EXPECT_EQ(features, 192);
}

}  // namespace
}  // namespace mezzo
