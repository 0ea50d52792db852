#include "mezzo/framework/kernels/vectors.h"

#include <cmath>

#include "mezzo/tests/support/every_number.h"
#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

constexpr Op kVectorOps[] = {Op::kGelu, Op::kGeluTanh, Op::kSilu,  Op::kSigmoid,   Op::kExp,
                             Op::kRelu, Op::kRelu6,    Op::kScale, Op::kHardSwish, Op::kHardSigmoid};

TEST(Vectors, FollowTheRulesOnEvery16BitNumber) {
  constexpr float kUnit = std::numeric_limits<float>::epsilon();
  // BF16's numbers reach over FP32's range.
  std::vector<float> x = every_number_of(DType::kBFloat16).values();
  std::ranges::copy(every_number_of(DType::kFloat16).values(), std::back_inserter(x));
  const std::vector<float> threes(x.size(), 3);
  for (const Op op : kVectorOps) {
    for (const MapResult result : {MapResult::kValue, MapResult::kGradientOfA}) {
      const MapRule rule{op, result};
      std::vector<float> actual = threes;
      apply_in_vectors(rule, x, threes, actual);
      for (size_t i = 0; i < x.size(); ++i) {
        const float expected = rule.at(x[i], 3, 3);
        if (actual[i] == expected || (std::isnan(actual[i]) && std::isnan(expected))) continue;
        // A slope is a sum of terms of about 1, which may cancel. In a tail, the argument's rounding is magnified.
        const double error = std::abs(double{actual[i]} - expected);
        const double size = std::abs(expected) + (result == MapResult::kValue ? 1e-30 : 1);
        ASSERT_LE(error / size, 8 * kUnit * (1 + std::min(std::abs(x[i]), 100.0F))) << name_of(op) << " at " << x[i];
      }
    }
  }
}

TEST(Vectors, GiveTheSameBitsAtEveryPlace) {
  const std::vector<float> x = random_normal({333}, 3).values();
  for (const Op op : kVectorOps) {
    for (const MapResult result : {MapResult::kValue, MapResult::kGradientOfA}) {
      std::vector<float> together = x;
      std::vector<float> alone = x;
      apply_in_vectors({op, result}, x, x, together);
      for (size_t i = 0; i < x.size(); ++i) apply_in_vectors({op, result}, {&x[i], 1}, {&x[i], 1}, {&alone[i], 1});
      EXPECT_EQ(alone, together) << name_of(op);
    }
  }
}

}  // namespace
}  // namespace mezzo
