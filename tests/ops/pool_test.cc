#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Pool);

// No two in a window are equal in any precision, because a tie has no derivative.
Tensor distinct_values(const Shape& shape) {
  std::vector<float> values(Tensor::empty(shape).numel());
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t pixel = i / shape[3];
    values[i] = (static_cast<float>((pixel * 37 + i % shape[3] * 11) % 251) - 125) / 64;
  }
  return Tensor::from_values(values, shape);
}

TEST_P(Pool, MatchesTheReference) {
  for (const Shape& shape : {Shape{2, 7, 9, 3}, Shape{2, 8, 5, 16}}) {
    for (const Pool2dOptions options : {Pool2dOptions{2, 2}, {3, 2, 1}, {3, 1, 1}, {5, 3, 2}, {1, 2}}) {
      for (const bool maximum : {true, false}) {
        SCOPED_TRACE(testing::Message() << "window " << options.size.height << " stride " << options.stride.height
                                        << " maximum " << maximum);
        check_op({{distinct_values(shape)},
                  [&](const Tensors& x) { return (maximum ? max_pool2d : avg_pool2d)(x[0], options); },
                  [&](const Arrays& x) {
                    return reference::pool(x[0], options.size, options.stride.height, options.padding.height, maximum);
                  }},
                 device);
      }
    }
  }
}

TEST_P(Pool, GlobalAverageMatchesTheReference) {
  for (const Shape& shape : {Shape{2, 7, 4, 3}, Shape{3, 1, 1, 8}, Shape{1, 8, 8, 24}}) {
    check_op({{random_normal(shape)},
              [](const Tensors& x) { return global_avg_pool(x[0]); },
              [&](const Arrays& x) { return reference::pool(x[0], {shape[1], shape[2]}, 1, 0, false); }},
             device);
  }
}

TEST_P(Pool, TheFirstOfEqualValuesTakesTheGradient) {
  for (const float value : {1.0F, -kInf}) {
    const Tensor x = require_grad(Tensor::full({1, 2, 2, 1}, value, DType::kFloat16, device));
    backward(max_pool2d(x));
    EXPECT_TRUE(has_values(grad(x), {1, 0, 0, 0}));
  }
}

TEST(PoolErrors, NameTheCause) {
  const Tensor x = Tensor::zeros({1, 4, 4, 1});
  EXPECT_TRUE(refuses([&] { max_pool2d(x, {.size = 5}); }, {"max_pool", "does not fit", "[1, 4, 4, 1]"}));
  EXPECT_TRUE(refuses([&] { max_pool2d(x, {.size = 0}); }, {"size must be 1 to"}));
  EXPECT_TRUE(refuses([&] { avg_pool2d(x, {.size = 2, .padding = 2}); }, {"avg_pool", "padding"}));
  EXPECT_TRUE(refuses([&] { global_avg_pool(Tensor::zeros({4})); }, {"[batch, height, width, channels]"}));
}

}  // namespace

}  // namespace mezzo
