// What FP16 and FP8 flush is healed, and what is sound is left alone.

#include <gmock/gmock.h>

#include <random>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/testing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/on_device_and_path.h"
#include "mezzo/tests/support/parts.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Underflow);

Samples rows_of(const Tensor& inputs, const Tensor& targets) {
  return {inputs.size(0),
          [=](int64_t index, int64_t) { return Sample{select(inputs, 0, index), select(targets, 0, index)}; }};
}

struct Healed {
  double loss;
  std::vector<std::string> sites;
};

Healed trained(Sequential model, Device device, Precision precision, const Samples& data,
               const std::function<void(Module&)>& prepare = {}) {
  model.to(device, precision);
  if (prepare) prepare(model);
  AdamW optimizer(model, {.lr = 0.01F, .epsilon = 1e-16F, .schedule = {Decay::kCosine, 0, 160}});
  const Progress end = train(model, optimizer, data, data, mse_loss, {.epochs = 20, .batch_size = 32});
  Healed result{end.validation.loss};
  for (const Promotion& site : end.promoted) result.sites.push_back(site.layer + " " + site.op);
  return result;
}

// It promotes just those sites, and reaches the loss of FP32, where only a cast can need it.
void expect_healing(const std::function<Sequential()>& make, Device device, const Samples& data,
                    const std::vector<std::string>& sites, const std::function<void(Module&)>& prepare = {}) {
  const auto run = [&](Precision precision) {
    return manual_seed(1), trained(make(), device, precision, data, prepare);
  };
  const Healed exact = run(Precision::kFp32);
  const Healed healed = run(Precision::kFp16);
  EXPECT_THAT(exact.sites, testing::Each(testing::EndsWith(" cast")));
  EXPECT_THAT(healed.sites, testing::UnorderedElementsAreArray(sites));
  EXPECT_NEAR(healed.loss, exact.loss, 0.1 * exact.loss + 1e-4);
}

Samples directions_of_size(float size) {
  manual_seed(0);
  const Tensor inputs = random_normal({256, 8});
  return rows_of(inputs * size, rms_norm(inputs));
}

TEST_P(Underflow, SquaresBehindAFrozenLayer) {
  const auto freeze = [](Module& model) { model.layer("0").freeze(); };
  const auto rms = [](const Tensor& h) { return h * rsqrt(mean_along(h * h, -1, true) + 1e-12F); };
  expect_healing([&] { return Sequential(Linear(8, 16, {.bias = false}), Lambda(rms), Linear(16, 8)); }, device,
                 directions_of_size(1e-4F), {"1 multiply"}, freeze);
}

TEST_P(Underflow, TinyInputs) {
  expect_healing([] { return Sequential(Linear(8, 16, {.bias = false}), RmsNorm(16, 1e-24F), Linear(16, 8)); }, device,
                 directions_of_size(1e-8F), {"0 linear"});
}

TEST_P(Underflow, AConstantThatIsLost) {
  const auto make = [] {
    return Sequential(Linear(8, 16), Lambda([](const Tensor& h) { return log(relu(h) + 1e-8F) * 0.1F; }),
                      Linear(16, 8));
  };
  const auto freeze = [](Module& model) { model.layer("0").freeze(); };
  expect_healing(make, device, directions_of_size(1), {"1 add"}, freeze);
  EXPECT_THAT(trained(make(), device, Precision::kFp16, directions_of_size(1)).sites, testing::Contains("1 add"));

  Sequential model = make();
  model.to(device);
  const std::optional<Blame> blame =
      find_blame(model, [&] { return mean(model(Tensor::full({2, 8}, 1, DType::kFloat32, device))); });
  EXPECT_THAT(blame.value_or(Blame()).message(), testing::HasSubstr("1, forward (add): a value is too small"));
}

TEST_P(Underflow, SmallFeaturesBesideALargeOneInFp8) {
  if (!supports(device, Precision::kFp8)) GTEST_SKIP() << "this GPU has no FP8";
  manual_seed(0);
  const Tensor small = random_normal({256, 15});
  const Samples data = rows_of(concatenate({Tensor::full({256, 1}, 3000), small * 0.01F}, 1),
                               concatenate({small, slice(small, 1, 0, 1)}, 1));
  Sequential model(Linear(16, 16));
  model.to(device, Precision::kFp8);
  model.parameters()[0].tensor.fill(1e-4F);
  model.set_precision(Op::kLinear, Precision::kFp8);
  AdamW optimizer(model, {.lr = 1e-5F});
  EXPECT_EQ(train(model, optimizer, data, {}, mse_loss, {.batch_size = 32}).promoted,
            (std::vector<Promotion>{{"0", "linear", Precision::kFp16, 1}}));
}

TEST_P(Underflow, AnExplicitCastThatOverflows) {
  const auto narrow = [](float factor, bool by_method) {
    return Lambda([=](const Tensor& x) {
      return tanh(by_method ? (x * factor).to(DType::kFloat16) : cast(x * factor, DType::kFloat16));
    });
  };
  const Tensor negative = -abs(random_normal({256, 8})) - 1;
  const Samples data = rows_of(negative, negative * 0 + 0.5F);
  for (const bool by_method : {false, true}) {
    expect_healing([&] { return Sequential(narrow(7e4F, by_method), Linear(8, 8)); }, device, data, {"0 cast"});
    const auto widen = [] { return Lambda([](const Tensor& x) { return cast(x, DType::kFloat32); }); };
    expect_healing([&] { return Sequential(Linear(8, 8), widen(), narrow(1e6F, by_method), Linear(8, 8)); }, device,
                   data, {"2 cast"});
  }
  // A mask stays one.
  const Tensor mask = Tensor::from_values({0, -1e9F, 0, 0, 0, 0, -kInf, 0}, {8}, DType::kFloat32, device);
  const auto masked = [&](const Tensor& x) { return softmax(x + cast(mask, x.dtype())); };
  expect_healing([&] { return Sequential(Linear(8, 8), Lambda(masked), Linear(8, 8)); }, device, data, {});
}

// A factor that FP16 cannot hold beside 1 is put in, and taken out again some layers on.
TEST_P(Underflow, AnyStretchOfARandomNetworkHeals) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 8; ++trial) {
    const float factor = trial % 2 == 0 ? 1e-9F : 1e7F;
    const uint32_t plan = random();
    const auto make = [&] {
      Sequential model(Linear(8, 8), Lambda([=](const Tensor& x) { return x * factor; }));
      for (int layer = 0; layer < 3; ++layer) {
        const uint32_t kind = plan >> 2 * layer & 3;
        if (kind < 2) model.append(Linear(8, 8, {.bias = false}));
        if (kind >= 2) model.append(Lambda([=](const Tensor& x) { return kind == 2 ? leaky_relu(x, 0.5F) : x + x; }));
      }
      model.append(Lambda([=](const Tensor& x) { return x / factor; }));
      return model;
    };
    const auto run = [&](Precision precision) {
      return manual_seed(trial), trained(make(), device, precision, directions_of_size(1));
    };
    const Healed healed = run(Precision::kFp16);
    EXPECT_THAT(healed.sites, testing::Contains("1 scale")) << trial;
    EXPECT_LT(healed.loss, 1.2 * run(Precision::kFp32).loss + 1e-3) << trial;
  }
}

TEST_P(Underflow, AnUpdateThatOverflowsIsSkipped) {
  for (const float weight : {1.0F, -3e38F}) {
    Linear model(1, 1, {.bias = false});
    model.to(device, Precision::kFp32);
    model.weight.fill(weight);
    const float gradient = weight > 0 ? 1e10F : 1;
    Sgd sgd(model, {.lr = weight > 0 ? 1e30F : 1e38F});
    const Tensor x = Tensor::full({1}, gradient, DType::kFloat32, device);
    const auto step = [&] {
      sgd.backward(sum(model(x)));
      sgd.step();
    };
    EXPECT_TRUE(skips_cleanly(model, sgd, step));
    EXPECT_EQ(sgd.status().overflow, Overflow::kUpdate);
    x.fill(1e-3F);
    EXPECT_FALSE(skips_step(sgd, step));
  }
}

TEST_P(Underflow, AnOutlierInTheLastBatchIsNoDivergence) {
  const Tensor inputs = random_normal({256, 8});
  const Samples clean = rows_of(inputs, slice(inputs, 1, 0, 1));
  for (const int64_t batch_size : {32, 128}) {
    for (uint64_t seed = 0; seed < 8; ++seed) {
      Samples data = clean;
      data.read = [&](int64_t index, int64_t epoch) {
        return Sample{clean.read(index, epoch).input,
                      index == 5 && epoch > 0 ? Tensor::full({1}, 999) : clean.read(index, epoch).target};
      };
      Linear model(8, 1);
      model.to(device);
      AdamW optimizer(model, {.lr = 0.01F});
      EXPECT_NO_THROW(
          train(model, optimizer, data, clean, mse_loss, {.epochs = 6, .batch_size = batch_size, .seed = seed}))
          << seed;
    }
  }
}

TEST_P(Underflow, AveragedWeightsHaveTheirOwnStatistics) {
  BatchNorm model(1, {.momentum = 1});
  model.to(device, Precision::kFp32);
  Optimizer optimizer(model, {{.rule = sgd_rule()}, {.rule = moving_average_rule(0.75F)}});
  for (const float centre : {4.0F, 8.0F, kNan}) {
    optimizer.backward(sum(model(Tensor::from_values({centre - 1, centre + 1}, {2, 1}, DType::kFloat32, device))));
    optimizer.step();
  }
  BatchNorm restored(1);
  restored.to(device, Precision::kFp32);
  Optimizer theirs(restored, {{.rule = sgd_rule()}, {.rule = moving_average_rule(0.75F)}});
  Checkpoint(model, optimizer).restore(restored, theirs);
  {
    const AveragedWeights averaged(theirs);
    EXPECT_TRUE(has_values(restored.running_mean, {5}));
  }
  EXPECT_TRUE(has_values(restored.running_mean, {8}));
}

}  // namespace
}  // namespace mezzo
