#include <cmath>
#include <numbers>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Softmax);

TEST_P(Softmax, MatchesTheReference) {
  for (const Shape& shape : {Shape{3}, Shape{2, 3, 7}, Shape{3, 301}}) {
    check_op({{random_normal(shape)},
              [](const Tensors& x) { return softmax(x[0]); },
              [](const Arrays& x) { return reference::softmax(x[0]); }},
             device);
  }
}

TEST_P(Softmax, CrossEntropyMatchesTheReference) {
  const std::vector<int32_t> labels = {2, 0, kIgnoredLabel, 1, 2};
  for (const int64_t classes : {3, 10, 301}) {
    for (const float smoothing : {0.0F, 0.1F}) {
      check_op({{random_normal({5, classes}, 2)},
                [&](const Tensors& x) {
                  return cross_entropy(x[0], Tensor::from_labels(labels, x[0].device()), {smoothing});
                },
                [&](const Arrays& x) { return reference::cross_entropy(x[0], labels, smoothing); }},
               device);
    }
  }
}

// A GPU keeps the first of these rows in shared memory, and of the others only the start.
TEST_P(Softmax, CrossEntropyOverAVocabulary) {
  for (const int32_t classes : {50'304, 128'256, 151'937}) {
    const std::vector<int32_t> labels = {classes - 1, kIgnoredLabel, 7};
    const Tensor values = random_normal({3, classes}, 3).to(DType::kFloat16);
    const Tensor expected = require_grad(values.to(DType::kFloat32));
    const Tensor logarithms = log_softmax(expected);
    const auto at = [&](int64_t row) { return select(select(logarithms, 0, row), 0, labels[row]); };
    const Tensor exact = (at(0) + at(2)) * -512;
    backward(exact);
    const Tensor logits = require_grad(values.to(device));
    const Tensor loss = cross_entropy(logits, Tensor::from_labels(labels, device)) * 1024;
    backward(loss);
    EXPECT_NEAR(loss.item(), exact.item(), 1e-5 * exact.item());
    EXPECT_TRUE(is_close(grad(logits), grad(expected), tolerance_of(Precision::kFp16)));
  }
}

// On a GPU, the end of such a row does not fit in shared memory.
TEST_P(Softmax, EveryPartOfALongRowCounts) {
  constexpr int32_t kClasses = 131'080;
  const auto results = [&](const Tensor& values, Device on) {
    const Tensor logits = require_grad(values.to(on));
    const Tensor loss = cross_entropy(logits, Tensor::from_labels({70'000, 3}, on), {.label_smoothing = 0.1F}) * 1024;
    backward(loss);
    return Tensors{loss, grad(logits)};
  };
  for (const Precision precision : supported(device, {Precision::kFp32, Precision::kFp16, Precision::kBf16})) {
    for (const int64_t place : {5, kClasses / 2, kClasses - 1}) {
      std::vector<float> values = random_normal({2, kClasses}).values();
      values[place] = 200;
      const Tensor given = Tensor::from_values(values, {2, kClasses}, storage_type(precision));
      const Tensors actual = results(given, device);
      const Tensors expected = results(given.to(DType::kFloat32), Device::cpu());
      for (size_t i = 0; i < actual.size(); ++i)
        EXPECT_TRUE(is_close(actual[i], expected[i], tolerance_of(precision))) << place;
      values[place] = kInf;
      EXPECT_TRUE(std::isnan(results(Tensor::from_values(values, {2, kClasses}, given.dtype()), device)[0].item()));
    }
  }
}

TEST_P(Softmax, MaskedClassesOfALongRowCountForNothing) {
  constexpr int32_t kClasses = 40'003;
  std::vector<float> mask(kClasses, -kInf);
  mask[kClasses - 9] = mask[kClasses - 1] = -300;
  const Tensor logits = require_grad(Tensor::zeros({1, kClasses}, DType::kFloat16, device));
  const Tensor loss = cross_entropy(logits + Tensor::from_values(mask, {kClasses}, DType::kFloat16, device),
                                    Tensor::from_labels({kClasses - 1}, device));
  backward(loss);
  EXPECT_NEAR(loss.item(), std::numbers::ln2, 1e-6);
  std::vector<float> expected(kClasses);
  expected[kClasses - 9] = 0.5F;
  expected[kClasses - 1] = -0.5F;
  EXPECT_TRUE(has_values(grad(logits), expected));
}

TEST_P(Softmax, IsForcedToFp32) {
  const PrecisionScope scope(Precision::kFp16);
  const Tensor logits = Tensor::zeros({1, 3}, DType::kFloat16, device);
  EXPECT_EQ(softmax(logits).dtype(), DType::kFloat32);
  EXPECT_EQ(cross_entropy(logits, Tensor::from_labels({0}, device)).dtype(), DType::kFloat32);
}

TEST_P(Softmax, ALabelThatIsNoClassGivesNan) {
  for (const int32_t label : {3, -2}) {
    EXPECT_TRUE(std::isnan(
        cross_entropy(Tensor::zeros({1, 3}, DType::kFloat32, device), Tensor::from_labels({label}, device)).item()));
  }
}

TEST(SoftmaxErrors, NameTheCause) {
  const Tensor logits = Tensor::zeros({2, 3});
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::from_labels({0})); }, {"cross_entropy", "[2, 3]", "[1]"}));
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::zeros({2})); }, {"int32"}));
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::from_labels({0, 0}), {kNan}); }, {"label_smoothing"}));
}

TEST_P(Softmax, ItsLogarithm) {
  for (const Shape& shape : {Shape{3, 7}, Shape{2, 1100}}) {
    check_op({{random_normal(shape, 2)},
              [](const Tensors& x) { return log_softmax(x[0]); },
              [](const Arrays& x) {
                return reference::map(reference::softmax(x[0]), [](double p) { return std::log(p); });
              }},
             device);
  }
  EXPECT_TRUE(
      has_values(log_softmax(Tensor::from_values({60'000, -60'000}, {2}, DType::kFloat16, device)), {0, -120'000}));
}

// PyTorch's definition, for rows of probabilities.
double weighted_entropy(const reference::Array& logits, const std::vector<double>& truth,
                        const std::vector<float>& weights, double smoothing) {
  const std::vector<double> probabilities = reference::softmax(logits).values;
  const size_t classes = weights.size();
  double total = 0;
  for (size_t i = 0; i < truth.size(); ++i) {
    if (!std::isnan(truth[i]))
      total -= weights[i % classes] * (truth[i] * (1 - smoothing) + smoothing / static_cast<double>(classes)) *
               std::log(probabilities[i]);
  }
  return total;
}

TEST_P(Softmax, CrossEntropyWithWeightsSoftLabelsAndASum) {
  const std::vector<float> weights = {0.5, 2, 1};
  const auto check = [&](const Tensor& labels, const std::vector<double>& truth, bool as_sum, double divisor) {
    check_op({{random_normal({3, 3})},
              [&](const Tensors& x) {
                const Device on = x[0].device();
                return cross_entropy(x[0], labels.to(on), {0.125F, -100, as_sum},
                                     Tensor::from_values(weights, {3}, DType::kFloat32, on));
              },
              [&](const Arrays& x) {
                return reference::tabulate(
                    {}, [&](const Shape&) { return weighted_entropy(x[0], truth, weights, 0.125) / divisor; });
              }},
             device);
  };
  const Tensor hard = Tensor::from_labels({1, -100, 0});
  const std::vector<double> one_hot = {0, 1, 0, kNan, kNan, kNan, 1, 0, 0};
  check(hard, one_hot, false, 2.5);
  check(hard, one_hot, true, 1);
  const std::vector<float> soft = {0.25, 0.75, 0, 0, 0, 1, 0.5, 0.25, 0.25};
  check(Tensor::from_values(soft, {3, 3}), {soft.begin(), soft.end()}, false, 3);
}

}  // namespace

}  // namespace mezzo
