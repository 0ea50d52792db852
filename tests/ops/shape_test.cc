#include <algorithm>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Shapes);

TEST_P(Shapes, PermuteMatchesTheReference) {
  for (const Shape& shape : {Shape{2, 3, 5}, Shape{4, 1, 16}}) {
    std::vector<int> order = {0, 1, 2};
    do {
      check_op({{random_normal(shape)},
                [&](const Tensors& x) { return permute(x[0], order); },
                [&](const Arrays& x) {
                  return reference::tabulate({shape[order[0]], shape[order[1]], shape[order[2]]}, [&](const Shape& at) {
                    Shape from(3);
                    for (int axis = 0; axis < 3; ++axis) from[order[axis]] = at[axis];
                    return x[0].at(from);
                  });
                }},
               device);
    } while (std::ranges::next_permutation(order).found);
  }
}

TEST_P(Shapes, SlicesAndTheirConcatenationMatchTheReference) {
  for (const int axis : {0, 1, -1}) {
    for (const int64_t cut : {1, 8}) {
      const Shape shape{9, 10, 16};
      const auto rolled = [&](const Tensors& x) {
        return concatenate({slice(x[0], axis, cut, x[0].size(axis)), slice(x[0], axis, 0, cut - x[0].size(axis))},
                           axis);
      };
      const auto expected = [&, along = (axis + 3) % 3](const Arrays& x) {
        return reference::tabulate(shape, [&](Shape at) {
          at[along] = (at[along] + cut) % shape[along];
          return x[0].at(at);
        });
      };
      check_op({{random_normal(shape)}, rolled, expected}, device);
    }
  }
}

TEST_P(Shapes, CopiesKeepEveryBitOfAnInteger) {
  const Tensor ids = reshape(Tensor::from_labels({1, 2'000'000'001, 3, 2'000'000'003}, device), {2, 2});
  std::vector<int32_t> values(2);
  select(transpose(ids, 0, 1), 0, -1).read_bytes(values.data());
  EXPECT_EQ(values, (std::vector{2'000'000'001, 2'000'000'003}));
}

// On a GPU, in tiles.
TEST_P(Shapes, TranspositionsOfRaggedSizesKeepEveryElement) {
  const std::function<Tensor(const Tensor&)> views[] = {
      [](const Tensor& x) { return transpose(x, 2, 3); }, [](const Tensor& x) { return permute(x, {0, 3, 1, 2}); },
      [](const Tensor& x) { return permute(slice(slice(x, 3, 3, 20), 2, 1, 130, 2), {1, 3, 0, 2}); },
      [](const Tensor& x) { return expand(transpose(select(x, 0, 1), 1, 2), {4, 3, 70, 131}); }};
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    const Tensor x = random_normal({2, 3, 131, 70}).to(dtype);
    for (const auto& view : views) {
      const ExecutionScope as_if_large({.recompute_from = 0});
      const Tensor leaf = require_grad(x.to(device));
      EXPECT_EQ(view(leaf).values(), view(x).values()) << &view - views;
      EXPECT_EQ((view(leaf * 2) + 1).values(), (view(x * 2) + 1).values()) << &view - views;
    }
  }
}

TEST_P(Shapes, ArithmeticBroadcasts) {
  const std::tuple<Shape, Shape, Shape> cases[] = {{{3, 1}, {1, 8}, {3, 8}},
                                                   {{2, 1, 5}, {4, 1}, {2, 4, 5}},
                                                   {{1, 3, 8}, {4, 3, 8}, {4, 3, 8}},
                                                   {{1, 1, 5}, {3, 5}, {1, 3, 5}},
                                                   {{2, 3, 2, 3}, {1, 3, 1, 1}, {2, 3, 2, 3}}};
  for (const auto& [a, b, result] : cases) {
    SCOPED_TRACE(testing::PrintToString(std::pair(a, b)));
    const auto expected = [&shape = result](const Arrays& x) {
      return reference::tabulate(shape, [&](const Shape& at) { return x[0].at(at) * x[1].at(at); });
    };
    check_op({{random_uniform(a, 0.5, 2), random_uniform(b, 0.5, 2)},
              [](const Tensors& x) { return x[0] * x[1]; },
              expected},
             device);
  }
}

TEST_P(Shapes, SumAndMeanAlongAnAxis) {
  for (const Shape& shape : {Shape{3, 5, 8}, Shape{2, 1100, 1}}) {
    for (int axis = 0; axis < 3; ++axis) {
      Shape kept = shape;
      kept[axis] = 1;
      const auto total = [&](const Arrays& x, double factor) {
        return reference::tabulate(kept, [&](Shape at) {
          double sum = 0;
          for (; at[axis] < shape[axis]; ++at[axis]) sum += x[0].at(at);
          return sum * factor;
        });
      };
      const Tensor input = random_uniform(shape);
      EXPECT_EQ(sum_along(input, axis, true).shape(), kept);
      EXPECT_EQ(mean_along(input, axis - 3).rank(), 2);
      if (input.numel() > 200 && axis != 1) continue;
      check_op({{input},
                [&](const Tensors& x) { return sum_along(x[0], axis); },
                [&](const Arrays& x) { return total(x, 1); }},
               device);
      check_op({{input},
                [&](const Tensors& x) { return mean_along(x[0], axis); },
                [&](const Arrays& x) { return total(x, 1.0 / static_cast<double>(shape[axis])); }},
               device);
    }
  }
}

TEST_P(Shapes, LongSumsOfSeveralGroups) {
  const Tensor x = expand(Tensor::from_values({1, 2, 3, 4, 5, 6}, {3, 1, 2}, DType::kFloat16, device), {3, 70'000, 2});
  EXPECT_TRUE(has_values(sum_along(x, 1), {70'000, 140'000, 210'000, 280'000, 350'000, 420'000}));
}

TEST(ShapeErrors, NameTheOpAndTheShapes) {
  const Tensor x = Tensor::zeros({2, 3});
  EXPECT_TRUE(refuses([&] { permute(x, {0, 0}); }, {"permute", "[0, 0]"}));
  EXPECT_TRUE(refuses([&] { permute(x, {0}); }, {"permute", "[2, 3]"}));
  EXPECT_TRUE(refuses([&] { slice(x, 1, 2, 4); }, {"slice", "[2, 3]"}));
  EXPECT_TRUE(refuses([&] { slice(x, 2, 0, 1); }, {"slice", "no axis 2"}));
  EXPECT_TRUE(refuses([&] { select(x, 0, 2); }, {"select", "position 2"}));
  EXPECT_TRUE(refuses([&] { concatenate({x, Tensor::zeros({3})}, 1); }, {"concatenate", "[3]"}));
  EXPECT_TRUE(refuses([&] { concatenate({}, 0); }, {"concatenate"}));
  EXPECT_TRUE(refuses([&] { expand(x, {3}); }, {"expand"}));
  EXPECT_TRUE(refuses([&] { sum_along(x, -3); }, {"sum", "no axis"}));
}

}  // namespace
}  // namespace mezzo
