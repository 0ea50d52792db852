// Empty tensors, and padding and dropping that depend on a shape.

#include <cmath>
#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Edges);

TEST_P(Edges, TensorsWithNoElements) {
  const auto ones = [&](const Shape& shape) { return require_grad(Tensor::full(shape, 1, DType::kFloat32, device)); };
  const Tensor none = ones({0, 4, 4, 8});
  const Tensor vector = ones({8});
  const Tensor matrix = ones({3, 8});
  const Tensor no_ids = Tensor::from_labels({}, device);
  const std::vector<std::pair<Tensor, Shape>> cases = {
      {relu(none) * vector + 1, none.shape()},
      {where(none > 0, sqrt(none), maximum(none, vector)), none.shape()},
      {softmax(none) + log_softmax(none) + masked_softmax(none, vector.detach()), none.shape()},
      {layer_norm(none, vector, vector) + rms_norm(none) + l2_normalize(none) + group_norm(none, 2), none.shape()},
      {batch_norm(none, vector, vector), none.shape()},
      {dropout(none, 0.5F) + drop_path(none, 0.5F), none.shape()},
      {attention(none, none, none), none.shape()},
      {linear(none, matrix), {0, 4, 4, 3}},
      {conv2d(none, ones({5, 3, 3, 8})), {0, 2, 2, 5}},
      {max_pool2d(none) + avg_pool2d(none), {0, 2, 2, 8}},
      {global_avg_pool(none), {0, 8}},
      {transpose(none, 0, 3), {8, 4, 4, 0}},
      {slice(matrix, 0, 1, 1), {0, 8}},
      {max_along(none, 1) + sum_along(none, 2), {0, 4, 8}},
      {embedding(no_ids, matrix), {0, 8}},
      {lstm(ones({0, 2, 8}), {ones({8, 8}), ones({8, 2})}).output, {0, 2, 2}},
  };
  for (const auto& [result, shape] : cases) {
    EXPECT_EQ(result.shape(), shape);
    EXPECT_EQ(result.values().size(), 0);
    backward(sum(result));
  }
  EXPECT_TRUE(has_values(grad(vector), std::vector<float>(8)));
  EXPECT_EQ(sum(none).item(), 0);
  EXPECT_TRUE(std::isnan(mean(none).item()));
  EXPECT_TRUE(has_values(matmul(ones({2, 0}), ones({0, 1})), {0, 0}));
  EXPECT_TRUE(has_values(sum_along(ones({2, 0}), 1), {0, 0}));
  EXPECT_TRUE(has_values(concatenate({ones({0}), ones({2})}, 0), {1, 1}));
  EXPECT_EQ(cross_entropy(ones({0, 3}), no_ids, {.sum = true}).item(), 0);
  EXPECT_TRUE(refuses([&] { argmax(none, 0); }, {"argmax"}));
}

TEST_P(Edges, SamePaddingPutsTheOddZeroAtTheEnd) {
  for (const auto& [filter, stride, side] : {std::tuple{3, 1, 5}, {2, 1, 5}, {3, 2, 6}, {4, 3, 7}}) {
    const int64_t places = (side + stride - 1) / stride;
    const int64_t before = std::max<int64_t>((places - 1) * stride + filter - side, 0) / 2;
    const auto padded = [&](const reference::Array& x) {
      const int64_t length = (places - 1) * stride + filter;
      return reference::tabulate({2, length, length, 3}, [&](const Shape& at) {
        const bool is_inside = std::min(at[1], at[2]) >= before && std::max(at[1], at[2]) < before + side;
        return is_inside ? x.at(at[0], at[1] - before, at[2] - before, at[3]) : 0;
      });
    };
    check_op({{random_normal({2, side, side, 3}), random_normal({4, filter, filter, 3})},
              [&](const Tensors& x) { return conv2d(x[0], x[1], {.stride = stride, .padding = kSamePadding}); },
              [&](const Arrays& x) { return reference::conv2d(padded(x[0]), x[1], {.stride = stride}); }},
             device);
  }
}

TEST_P(Edges, DropPathDropsWholeSamples) {
  const Tensor x = require_grad(Tensor::full({400, 3, 3}, 1, DType::kFloat16, device));
  const Tensor y = drop_path(x, 0.75F);
  const std::vector<float> totals = sum_along(reshape(y, {400, 9}), 1).values();
  EXPECT_EQ(std::ranges::count(totals, 0) + std::ranges::count(totals, 36), 400);
  EXPECT_NEAR(std::ranges::count(totals, 36), 100, 30);
  backward(sum(y));
  EXPECT_TRUE(has_values(grad(x), y.values()));
  DropPath layer(0.75F);
  layer.eval();
  EXPECT_TRUE(has_values(layer(x), x.values()));
}

}  // namespace
}  // namespace mezzo
