#include <cmath>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(BatchNormOp);

std::vector<Shape> shapes() { return {{9, 3}, {3, 5, 4, 8}, {2, 3, 3, 21}, {2, 2, 3, 136}, {1100, 16}}; }

Tensors inputs_for(const Shape& shape) {
  return {random_uniform(shape, -1, 3), random_uniform({shape.back()}, 0.5, 1.5),
          random_uniform({shape.back()}, -1, 1)};
}

reference::Array normalize(const Arrays& x) {
  return reference::batch_norm(x[0], reference::moments(x[0]), x[1], x[2]);
}
reference::Array rectify(const reference::Array& x) {
  return reference::map(x, [](double value) { return std::max(value, 0.0); });
}

Tensor rectified_if(bool wanted, const Tensor& x) { return wanted ? relu(x) : x; }

TEST_P(BatchNormOp, MatchesTheReference) {
  for (const Shape& shape : shapes()) {
    for (const bool relu : {false, true}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(shape, relu)));
      check_op({inputs_for(shape),
                [&](const Tensors& x) { return rectified_if(relu, batch_norm(x[0], x[1], x[2])); },
                [&](const Arrays& x) { return relu ? rectify(normalize(x)) : normalize(x); },
                {1, 2}},
               device);
    }
  }
}

TEST_P(BatchNormOp, WithAnAddendMatchesTheReference) {
  for (const Shape& shape : shapes()) {
    // The sum stays far from 0, where rounding would decide the ReLU.
    std::vector<float> addend = random_normal(shape).values();
    for (float& value : addend) value += std::copysign(6.0F, value);
    Tensors inputs = inputs_for(shape);
    inputs.push_back(Tensor::from_values(addend, shape));
    for (const bool relu : {false, true}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(shape, relu)));
      const auto expected = [&](const Arrays& x) {
        const reference::Array sum = reference::zip(normalize(x), x[3], std::plus());
        return relu ? rectify(sum) : sum;
      };
      check_op({inputs,
                [&](const Tensors& x) { return rectified_if(relu, batch_norm(x[0], x[1], x[2]) + x[3]); },
                expected,
                {1, 2}},
               device);
    }
  }
}

TEST_P(BatchNormOp, EvaluationUsesTheRunningStatistics) {
  const Tensor mean = random_normal({5});
  const Tensor variance = random_uniform({5}, 0.5, 2);
  const auto op = [&](const Tensors& x) {
    return batch_norm(x[0], x[1], x[2], {false, mean.to(x[0].device()), variance.to(x[0].device())});
  };
  const reference::Moments moments{reference::Array(mean), reference::Array(variance)};
  check_op({inputs_for({1, 3, 2, 5}),
            op,
            [&](const Arrays& x) { return reference::batch_norm(x[0], moments, x[1], x[2]); },
            {1, 2}},
           device);
}

TEST_P(BatchNormOp, RunningStatisticsTakeTheUnbiasedVarianceAndNothingInfinite) {
  const Tensor one = Tensor::full({2}, 1, DType::kFloat32, device);
  const BatchNormOptions options{.running_mean = one.clone(), .running_variance = one.clone(), .momentum = 0.5};
  batch_norm(Tensor::from_values({1, 0, 5, kInf}, {2, 2}, DType::kFloat16, device), one, one, options);
  EXPECT_TRUE(has_values(options.running_mean, {2, 1}));
  EXPECT_TRUE(has_values(options.running_variance, {4.5, 1}));
}

TEST(BatchNormErrors, NameTheCause) {
  const Tensor vector = Tensor::zeros({3});
  EXPECT_TRUE(refuses([&] { batch_norm(Tensor::zeros({2, 4}), vector, vector); }, {"batch_norm", "weight", "[4]"}));
  EXPECT_TRUE(refuses([&] { batch_norm(Tensor::zeros({1, 3}), vector, vector); }, {"more than one value"}));
  EXPECT_TRUE(
      refuses([&] { batch_norm(Tensor::zeros({2, 3}), vector, vector, {.training = false}); }, {"running_mean"}));
}

}  // namespace

}  // namespace mezzo
