#include <cmath>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(RowNorms);

TEST_P(RowNorms, MatchTheReference) {
  for (const Shape& shape : {Shape{5}, Shape{2, 19, 16}, Shape{3, 301}, Shape{2, 2056}}) {
    SCOPED_TRACE(testing::PrintToString(shape));
    const int64_t width = shape.back();
    const Tensors inputs = {random_normal(shape, 2) + 1, random_normal({width}), random_normal({width})};
    const auto scaled = [](const Arrays& x, bool centred, double epsilon) {
      return reference::zip(reference::standardize(x[0], centred, epsilon), x[1], std::multiplies());
    };
    check_op({inputs,
              [](const Tensors& x) { return layer_norm(x[0], x[1], x[2]); },
              [&](const Arrays& x) { return reference::zip(scaled(x, true, 1e-5), x[2], std::plus()); },
              {1, 2}},
             device);
    check_op({{inputs[0], inputs[1]},
              [](const Tensors& x) { return rms_norm(x[0], x[1]); },
              [&](const Arrays& x) { return scaled(x, false, 1e-6); },
              {1}},
             device);
    check_op({{inputs[0]},
              [](const Tensors& x) { return l2_normalize(x[0]); },
              [&](const Arrays& x) {
                return reference::map(reference::standardize(x[0], false, 0),
                                      [&](double value) { return value / std::sqrt(width); });
              }},
             device);
  }
}

TEST_P(RowNorms, AShortRowIsDividedByEpsilon) {
  const Tensor x = require_grad(Tensor::from_values({0, 0, 0.25F, 0}, {2, 2}, DType::kFloat32, device));
  const Tensor y = l2_normalize(x, 0.5F);
  EXPECT_TRUE(has_values(y, {0, 0, 0.5F, 0}));
  backward(sum(y));
  EXPECT_TRUE(has_values(grad(x), {2, 2, 2, 2}));
}

using RowNormsOnGpu = OnGpu;

// A tensor this large gives each row half as many threads.
TEST_F(RowNormsOnGpu, ManyRowsComeOutAsAFewDo) {
  for (const int64_t width : {32, 504, 2048}) {
    SCOPED_TRACE(width);
    const int64_t few = (1 << 22) / width + 1;
    const Tensor x = cast((random_normal({2 * few, width}, 2) + 1).to(device), DType::kFloat16);
    const Tensor weight = random_normal({width}).to(device);
    const Tensor in_halves =
        concatenate({layer_norm(slice(x, 0, 0, few), weight), layer_norm(slice(x, 0, few, 2 * few), weight)}, 0);
    EXPECT_TRUE(is_close(layer_norm(x, weight), in_halves, tolerance_of(Precision::kFp16)));
  }
}

TEST(RowNormErrors, NameTheCause) {
  const Tensor x = Tensor::zeros({2, 3});
  EXPECT_TRUE(refuses([&] { layer_norm(x, Tensor::zeros({2})); }, {"layer_norm", "[3]", "[2]"}));
  EXPECT_TRUE(refuses([&] { rms_norm(x, {}, 0); }, {"rms_norm", "epsilon"}));
}

// Each sample's group gathered into a row, standardised, and put back.
reference::Array group_reference(const Arrays& x, int64_t groups) {
  const int64_t channels = x[0].shape.back();
  const int64_t width = channels / groups;
  const int64_t places = std::ssize(x[0].values) / x[0].shape[0] / channels;
  const auto source = [&](int64_t i) {
    const int64_t row = i / (places * width);
    return (row / groups * places + i / width % places) * channels + row % groups * width + i % width;
  };
  reference::Array rows({x[0].shape[0] * groups, places * width});
  for (int64_t i = 0; i < std::ssize(rows.values); ++i) rows.values[i] = x[0].values[source(i)];
  rows = reference::standardize(rows, true, 1e-5);
  reference::Array y = x[0];
  for (int64_t i = 0; i < std::ssize(rows.values); ++i)
    y.values[source(i)] = rows.values[i] * x[1].values[source(i) % channels] + x[2].values[source(i) % channels];
  return y;
}

TEST_P(RowNorms, OverGroupsOfChannels) {
  for (const auto& [shape, groups] :
       {std::pair{Shape{2, 3, 3, 6}, 2}, {{3, 16}, 2}, {{2, 9, 11, 16}, 1}, {{2, 7, 5}, 5}}) {
    SCOPED_TRACE(testing::PrintToString(shape));
    check_op({{random_normal(shape) + 1, random_normal({shape.back()}), random_normal({shape.back()})},
              [&](const Tensors& x) { return group_norm(x[0], groups, x[1], x[2]); },
              [&](const Arrays& x) { return group_reference(x, groups); },
              {1, 2}},
             device);
  }
  EXPECT_TRUE(refuses([] { group_norm(Tensor::zeros({2, 6}), 4); }, {"group_norm", "4"}));
}

}  // namespace
}  // namespace mezzo
