#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Matmul);

struct Sizes {
  Shape input;
  int64_t columns;
};

std::vector<Sizes> sizes() {
  return {{{1, 1}, 1}, {{5, 7}, 3}, {{16, 32}, 24}, {{2, 3, 9}, 10}, {{13}, 8}, {{131, 40}, 67}};
}

TEST_P(Matmul, MatchesTheReference) {
  for (const auto& [input, columns] : sizes()) {
    SCOPED_TRACE(testing::PrintToString(input));
    check_op({{random_normal(input), random_normal({input.back(), columns})},
              [](const Tensors& x) { return matmul(x[0], x[1]); },
              [](const Arrays& x) { return reference::matmul(x[0], x[1], false); }},
             device);
  }
}

TEST_P(Matmul, LinearMatchesTheReference) {
  for (const auto& [input, columns] : sizes()) {
    SCOPED_TRACE(testing::PrintToString(input));
    check_op({{random_normal(input), random_normal({columns, input.back()}), random_normal({columns})},
              [](const Tensors& x) { return linear(x[0], x[1], x[2]); },
              [](const Arrays& x) { return reference::zip(reference::matmul(x[0], x[1], true), x[2], std::plus()); }},
             device);
  }
}

TEST(MatmulErrors, NameTheOpAndTheShapes) {
  const Tensor x = Tensor::zeros({2, 3});
  EXPECT_TRUE(refuses([&] { matmul(x, x); }, {"matmul", "[2, 3]"}));
  EXPECT_TRUE(refuses([&] { linear(x, Tensor::zeros({3, 2})); }, {"linear", "[3, 2]"}));
  EXPECT_TRUE(refuses([&] { linear(x, x, Tensor::zeros({3})); }, {"linear", "bias"}));
}

}  // namespace

}  // namespace mezzo
