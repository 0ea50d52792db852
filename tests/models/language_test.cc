#include <gmock/gmock.h>

#include "mezzo/framework/io/json.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"
#include "mezzo/tests/support/tiny_llama.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Language);

std::vector<std::unique_ptr<LanguageModel>> tiny_decoders(Device device, Precision precision = Precision::kFp32) {
  using enum LlamaOptions::Family;
  std::vector<std::unique_ptr<LanguageModel>> models;
  for (const auto family : {kLlama, kQwen2, kQwen3}) models.push_back(std::make_unique<Llama>(tiny_llama(family)));
  models.push_back(std::make_unique<Gpt2>(Gpt2Options{50, 80, 16, 2, 2}));
  for (const auto& model : models) enlarge_weights(*model), model->to(device, precision);
  return models;
}

// The loss, and then each parameter's gradient, which it clears.
std::vector<Tensor> loss_and_gradients(const Module& model, const Tensor& loss) {
  backward(loss);
  std::vector results = {loss.detach()};
  for (const auto& [name, parameter] : model.parameters()) {
    results.push_back(grad(parameter).clone());
    grad(parameter).fill(0);
  }
  return results;
}

void expect_alike(const std::vector<Tensor>& actual, const std::vector<Tensor>& expected, double tolerance) {
  for (size_t i = 0; i < expected.size(); ++i)
    EXPECT_TRUE(is_close_overall(actual[i].values(), expected[i].values(), tolerance)) << i;
}

TEST_P(Language, TheCacheGivesTheLogitsOfTheWholeRow) {
  for (const auto& model : tiny_decoders(device)) {
    const Tensor ids = token_rows(2, 68, device);
    const Tensor whole = (*model)(ids);
    KeyValueCache cache;
    for (const int64_t end : {1, 6, 7, 63, 64, 65, 68}) {
      const Tensor logits = model->next_logits(slice(ids, 1, cache.length(), end), cache);
      EXPECT_TRUE(is_close(logits, select(whole, 1, end - 1), 1e-4)) << end;
    }
    EXPECT_TRUE(refuses([&] { model->next_logits(token_rows(2, 13, device), cache); }, {"81 tokens", "context", "80"}));
  }
}

TEST_P(Language, PackedDocumentsGiveWhatEachDoesAlone) {
  EXPECT_THAT(document_positions({5, 9, 9, 4, 4, 9, 1}, 9), testing::ElementsAre(0, 1, 0, 0, 1, 2, 0));
  for (const auto& model : tiny_decoders(device)) {
    const Tensor ids = token_rows(1, 9, device);
    const Tensor targets = token_rows(1, 9, device, 1);
    const auto alone = [&](int64_t begin, int64_t end) {
      return model->loss(slice(ids, 1, begin, end), slice(targets, 1, begin, end)) *
             (static_cast<float>(end - begin) / 9);
    };
    const std::vector<Tensor> expected = loss_and_gradients(*model, alone(0, 4) + alone(4, 5) + alone(5, 9));
    recompute_blocks(*model);
    const Tensor positions = Tensor::from_integers({0, 1, 2, 3, 0, 0, 1, 2, 3}, {1, 9}, DType::kInt64, device);
    expect_alike(loss_and_gradients(*model, model->loss(ids, targets, positions)), expected, 1e-4);
  }
}

TEST_P(Language, TheLossInChunksIsTheWholeOne) {
  for (const Precision precision : supported(device)) {
    for (const CrossEntropyOptions& options : {CrossEntropyOptions{0.1F, 3}, {.sum = true}}) {
      Sequential model(Linear(8, 16), Linear(16, 50, {.bias = false}));
      model.to(device, precision);
      const Tensor& head = dynamic_cast<Linear&>(model.layer("1")).weight;
      const Tensor x = random_normal({3, 7, 8}).to(device);
      const Tensor labels = token_rows(3, 7, device);
      const auto loss = [&](int64_t rows) {
        return model.call([&] { return linear_cross_entropy(model.layer("0")(x), head, labels, options, rows); });
      };
      const std::vector<Tensor> expected = loss_and_gradients(model, cross_entropy(model(x), labels, options) * 2);
      expect_alike(loss_and_gradients(model, loss(8) * 2), expected, tolerance_of(precision));
      const NoGrad no_grad;
      EXPECT_TRUE(is_close(loss(8) * 2, expected[0], tolerance_of(precision)));
    }
  }
}

TEST_P(Language, TheLossInChunksNeverHoldsAllLogitsAndHeals) {
  constexpr int64_t kRows = 512;
  constexpr int64_t kClasses = 1024;
  Sequential model(Linear(8, 8), Linear(8, kClasses, {.bias = false}));
  model.to(device);
  const Tensor& head = dynamic_cast<Linear&>(model.layer("1")).weight;
  Sgd optimizer(model, {.lr = 1e-9F, .loss_scale = LossScaleOptions{.initial = 1}});
  const Tensor x = Tensor::full({kRows, 8}, 1, DType::kFloat32, device);
  const Tensor labels = Tensor::zeros({kRows}, DType::kInt32, device);
  const auto loss = [&](const Batch&) {
    return model.layer("1").call(model.layer("0")(x),
                                 [&](const Tensor& h) { return linear_cross_entropy(h, head, labels, {}, 32); });
  };
  SampleLoader nothing({1, [](int64_t, int64_t) { return Sample{Tensor::zeros({1})}; }}, device, {1});
  HealingStep step(model, optimizer, nothing, loss);
  for (int i = 0; i < 3; ++i) step();
  reset_peak_memory(device);
  const int64_t before = memory_use(device).current;
  optimizer.backward(loss({}));
  EXPECT_LT(memory_use(device).peak - before, kRows * kClasses * 2 / 4);
  optimizer.step();
  const float expected = cross_entropy(model(x), labels).item();
  EXPECT_NEAR(optimizer.status().loss, expected, 1e-3);

  head.fill(3e4);
  x.fill(30);
  HealingStep later(model, optimizer, nothing, loss);
  later();
  EXPECT_EQ(later.finish().skipped_steps, 0);
  EXPECT_THAT(model.promotions(), testing::Contains(testing::Field(&Promotion::layer, "1")));
}

TEST_P(Language, SamplingFollowsItsOptions) {
  const auto models = tiny_decoders(device);
  LanguageModel& model = *models.front();
  const std::vector<int32_t> greedy = model.generate({3, 4}, {.max_tokens = 6, .temperature = 0});
  std::vector<int32_t> row = {3, 4};
  row.insert(row.end(), greedy.begin(), greedy.end() - 1);
  const std::vector<int64_t> likeliest = argmax(model(Tensor::from_labels(row, device).view({1, 7})), -1).integers();
  EXPECT_THAT(greedy, testing::ElementsAreArray(likeliest.begin() + 1, likeliest.end()));
  EXPECT_EQ(model.generate({3, 4}, {.max_tokens = 6, .top_k = 1}), greedy);
  EXPECT_EQ(model.generate({3, 4}, {.max_tokens = 6, .top_p = 1e-6F}), greedy);
  EXPECT_THAT(model.generate({3, 4}, {.temperature = 0, .stop_tokens = {greedy[0]}}), testing::ElementsAre(greedy[0]));
  EXPECT_EQ(model.generate(std::vector<int32_t>(78, 1)).size(), 3);
  EXPECT_TRUE(model.is_training());

  const std::vector<float> chances = softmax(model(Tensor::from_labels({3}, device).view({1, 1})) * 2).values();
  const auto best = std::ranges::max_element(chances);
  int hits = 0;
  for (uint64_t seed = 0; seed < 200; ++seed)
    hits += model.generate({3}, {1, 0.5F, 0, 1, {}, seed})[0] == best - chances.begin() ? 1 : 0;
  EXPECT_NEAR(hits / 200.0, *best, 0.1);
}

TEST_P(Language, SamplingGoesOnInFp32AfterAnOverflow) {
  std::vector<std::vector<int32_t>> samples;
  for (const Precision precision : {Precision::kFp32, Precision::kFp16}) {
    manual_seed(1);
    Llama model(tiny_llama());
    enlarge_weights(model);
    enlarge_weights(model.layer("model.layers.0.mlp"), 300);
    model.to(device, precision);
    samples.push_back(model.generate({3, 4}, {.max_tokens = 5}));
  }
  EXPECT_EQ(samples[0], samples[1]);
  EXPECT_FALSE(everything_in_fp32());
}

TEST_P(Language, ABadTokenIsNamedAlsoInALaterStep) {
  Llama model(tiny_llama());
  model.to(device);
  const auto row = [&](int32_t last) { return Tensor::from_labels({1, last}, device).view({1, 2}); };
  EXPECT_TRUE(refuses([&] { model(row(50)); }, {"token 50 at place 1 of row 0", "vocabulary of 50"}));
  EXPECT_TRUE(refuses([&] { model.loss(row(1), row(-7)); }, {"token -7"}));
  EXPECT_TRUE(all_finite(model.loss(row(1), row(-100))));
  AdamW optimizer(model, {.loss_scale = LossScaleOptions{.initial = 8}});
  const Samples rows{8, [](int64_t, int64_t epoch) { return Sample{Tensor::from_labels({1, epoch > 0 ? 77 : 2})}; }};
  const TrainOptions options{.epochs = 2, .batch_size = 2, .loss_of_batch = [&](const Batch& batch) {
                               return model.loss(batch.images, batch.images);
                             }};
  EXPECT_TRUE(refuses([&] { train(model, optimizer, rows, {}, {}, options); }, {"token 77"}));
  EXPECT_EQ(optimizer.status().updates(), 4);
  EXPECT_TRUE(all_finite(model));
}

TEST(LlamaFiles, AFolderLoadsAsItWasSavedAndWhatIsNotImplementedIsNamed) {
  const ScratchFolder scratch;
  LlamaOptions options = tiny_llama(LlamaOptions::Family::kQwen3);
  options.rotary = {100, RotaryOptions::Scaling::kYarn, 4, 20, 1, 2, 1.2};
  options.stop_tokens = {7, 8};
  Llama model(options);
  enlarge_weights(model);
  model.save(scratch.path("model"));
  Llama loaded = Llama::load(scratch.path("model"));
  const Tensor ids = token_rows(1, 30, {});
  EXPECT_EQ(loaded(ids).values(), model(ids).values());
  EXPECT_EQ(loaded.options().stop_tokens, options.stop_tokens);

  const auto config = nlohmann::json::parse(scratch.read("model/config.json"));
  const auto load = [&] { Llama::load(scratch.path("model")); };
  for (const auto& [change, word] :
       std::map<std::string, std::string>{{R"({"use_sliding_window": true})", "use_sliding_window"},
                                          {R"({"hidden_act": "gelu"})", "hidden_act"},
                                          {R"({"model_type": "mistral"})", "mistral"},
                                          {R"({"hidden_size": "wide"})", "hidden_size"},
                                          {R"({"num_attention_heads": 0})", "num_attention_heads"},
                                          {R"({"num_hidden_layers": 100000})", "model.layers.99999"},
                                          {R"({"rope_scaling": {"rope_type": "dynamic"}})", "dynamic"},
                                          {R"({"rope_scaling": {"mscale": 0.7}})", "mscale"},
                                          {R"({"quantization_config": {"bits": 4}})", "quantization_config"}}) {
    nlohmann::json changed = config;
    changed.merge_patch(nlohmann::json::parse(change));
    scratch.write("model/config.json", changed.dump());
    EXPECT_TRUE(refuses(load, {word})) << change;
  }
  scratch.write("model/config.json", config.dump());
  std::filesystem::rename(scratch.path("model/model.safetensors"), scratch.path("model/a.safetensors"));
  scratch.write("model/model.safetensors.index.json",
                R"({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}})");
  EXPECT_TRUE(refuses(load, {"b.safetensors", "not there"}));
}

}  // namespace
}  // namespace mezzo
