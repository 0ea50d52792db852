#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Conv);

struct Case {
  Shape x;
  Shape weight;
  Conv2dOptions options;
};

void check(const std::vector<Case>& cases, Device device) {
  for (const auto& [input, weight, options] : cases) {
    SCOPED_TRACE(testing::PrintToString(std::pair(input, weight)));
    const auto op = [&, plain = options](const Tensors& x) {
      Conv2dOptions with_bias = plain;
      with_bias.bias = x[2];
      return conv2d(x[0], x[1], with_bias);
    };
    check_op({{random_normal(input), random_normal(weight), random_normal({weight[0]})},
              op,
              [&, plain = options](const Arrays& x) {
                return reference::zip(reference::conv2d(x[0], x[1], plain), x[2], std::plus());
              }},
             device);
  }
}

TEST_P(Conv, StrideAndPadding) {
  check({{{2, 6, 5, 8}, {16, 3, 3, 8}, {.padding = 1}},
         {{2, 7, 6, 16}, {8, 1, 1, 16}, {}},
         {{1, 8, 7, 8}, {8, 1, 1, 8}, {.stride = 2}},
         {{1, 9, 8, 8}, {8, 2, 3, 8}, {.stride = {3, 2}, .padding = {0, 3}}}},
        device);
}

TEST_P(Conv, ChannelsThatAreNotMultiplesOfEight) {
  check({{{2, 11, 9, 3}, {10, 7, 7, 3}, {.stride = 2, .padding = 3}}, {{3, 4, 5, 11}, {1, 3, 3, 11}, {.padding = 1}}},
        device);
}

TEST_P(Conv, DilationAndGroups) {
  check({{{1, 9, 8, 5}, {6, 3, 2, 5}, {.padding = 2, .dilation = {2, 3}}},
         {{2, 5, 5, 6}, {6, 3, 3, 1}, {.padding = 1, .groups = 6}},
         {{3, 8, 7, 10}, {10, 5, 2, 1}, {.stride = 2, .padding = 2, .dilation = {1, 2}, .groups = 10}},
         {{1, 5, 4, 18}, {20, 3, 3, 9}, {.stride = 2, .padding = 1, .groups = 2}}},
        device);
}

// Blame reads them so, while a weight's gradient is still on the side branch.
TEST_P(Conv, AnObserverSeesFinishedGradients) {
  if (!device.is_cuda()) GTEST_SKIP() << "the CPU has no side branch";
  struct LastGradient final : Observer {
    void on_forward(std::string_view, const Tensors&, const Tensor&) override {}
    void on_gradient(const Node&, const Tensor& gradient, bool) override { values = gradient.values(); }

    std::vector<float> values;
  } last;
  const ExecutionScope execution({.deterministic = true, .fuse = false});
  const Tensor x = random_normal({16, 64, 64, 32}).to(device);
  const Tensor weight = require_grad(random_normal({32, 7, 7, 32}).to(device));
  const Scoped<Observer*> observing(thread_context().observer, &last);
  backward(conv2d(x, weight, {.padding = 3}), x);
  EXPECT_EQ(last.values, grad(weight).values());
}

TEST(ConvErrors, NameTheCause) {
  const Tensor x = Tensor::zeros({1, 4, 4, 6});
  EXPECT_TRUE(refuses([&] { conv2d(x, Tensor::zeros({2, 3, 3, 5})); }, {"conv2d", "[1, 4, 4, 6]", "[2, 3, 3, 5]"}));
  EXPECT_TRUE(refuses([&] { conv2d(x, Tensor::zeros({2, 5, 5, 6})); }, {"does not fit"}));
  EXPECT_TRUE(refuses([&] { conv2d(x, Tensor::zeros({2, 1, 1, 6}), {.stride = 0}); }, {"stride"}));
  EXPECT_TRUE(refuses([&] { conv2d(x, Tensor::zeros({2, 1, 1, 2}), {.groups = 3}); }, {"3 groups"}));
  EXPECT_TRUE(refuses([&] { conv2d(x, Tensor::zeros({2, 1, 1, 6}), {.bias = Tensor::zeros({1})}); }, {"bias"}));
}

}  // namespace

}  // namespace mezzo
