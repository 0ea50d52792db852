#include <gmock/gmock.h>

#include <random>
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/testing.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Indexing);

Tensor counting(const Shape& shape, Device device) {
  double count = 1;
  for (const int64_t size : shape) count *= static_cast<double>(size);
  return reshape(arange(0, count, 1, device, DType::kFloat32), shape);
}

TEST_P(Indexing, IntegersStayExact) {
  constexpr int64_t kLarge = (int64_t{1} << 60) + 1;
  const Tensor a = Tensor::from_integers({kLarge, -7, 7}, {3}, DType::kInt64, device);
  const Tensor b = Tensor::from_labels({2, 2, -2}, device);
  EXPECT_EQ((a * b + 1).integers(), (Shape{2 * kLarge + 1, -13, -13}));
  EXPECT_EQ(floor_divide(a, b).integers(), (Shape{kLarge / 2, -4, -4}));
  EXPECT_EQ(remainder(a, b).integers(), (Shape{1, 1, -1}));
  EXPECT_EQ(fmod(a, b).integers(), (Shape{1, -1, 1}));
  EXPECT_EQ(sum(a).integers(), Shape{kLarge});
  EXPECT_EQ(concatenate({cumsum(b, 0), max_along(a, 0, true), min_along(a, {0}, true)}, 0).integers(),
            (Shape{2, 4, 2, kLarge, -7}));
  EXPECT_TRUE(has_values(b / 4, {0.5F, 0.5F, -0.5F}));
  const Tensor right = is_equal(argmax(counting({3, 3}, device)), b.to(DType::kInt64));
  EXPECT_EQ(right.dtype(), DType::kBool);
  EXPECT_FLOAT_EQ(mean(right).item(), 2.0F / 3);
  EXPECT_EQ(logical_xor(logical_not(right), logical_and(a > 0, logical_or(right, b < 0))).integers(), (Shape{1, 0, 0}));
}

TEST_P(Indexing, ValuesAreAsPyTorchsInEveryType) {
  const auto of = [&](const Shape& values, const Shape& shape) {
    return Tensor::from_integers(values, shape, DType::kInt64, device);
  };
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt64, DType::kUInt8}) {
    SCOPED_TRACE(name_of(dtype));
    const Tensor x = counting({2, 3}, device).to(dtype);
    EXPECT_TRUE(has_values(index_select(x, 1, of({-1, 0}, {2})), {2, 0, 5, 3}));
    EXPECT_TRUE(has_values(gather(x, 0, of({1, 0}, {1, 2})), {3, 1}));
    EXPECT_TRUE(has_values(scatter_add(x, 1, of({2, 2}, {1, 2}), x + 1), {0, 1, 5, 3, 4, 5}));
    EXPECT_TRUE(has_values(scatter(x, 1, of({0, 0, 1, 2}, {2, 2}), x), {1, 1, 2, 3, 3, 4}));
    EXPECT_TRUE(has_values(index_put(x, {of({0, 1}, {2}), of({-1}, {})}, Tensor::full({}, 9, dtype, device)),
                           {0, 1, 9, 3, 4, 9}));
    EXPECT_TRUE(has_values(flip(x, {0, 1}), {5, 4, 3, 2, 1, 0}));
    EXPECT_TRUE(has_values(roll(x, -4, 1), {1, 2, 0, 4, 5, 3}));
    EXPECT_TRUE(has_values(slice(x, 1, 0, 3, 2), {0, 2, 3, 5}));
    const Tensor ten = arange(0, 10, 1, device, dtype);
    EXPECT_TRUE(has_values(slice(ten, 0, 1, 10, 2), {1, 3, 5, 7, 9}));
    EXPECT_TRUE(has_values(slice(ten, 0, 1, 10, 4), {1, 5, 9}));
    EXPECT_TRUE(has_values(slice(ten, 0, -4, -1, 2), {6, 8}));
    EXPECT_TRUE(has_values(slice(ten, 0, -5, 10, 4), {5, 9}));
    EXPECT_TRUE(has_values(stack(split(x, 1), 2), {0, 3, 1, 4, 2, 5}));
    EXPECT_TRUE(has_values(pad(x, {-2, 1, 0, 0}, PadMode::kConstant, 7), {2, 7, 5, 7}));
    const Tensor row = select(x, 0, 0);
    EXPECT_TRUE(has_values(pad(row, {2, 1}, PadMode::kReflect), {2, 1, 0, 1, 2, 1}));
    EXPECT_TRUE(has_values(pad(row, {2, 1}, PadMode::kReplicate), {0, 0, 0, 1, 2, 2}));
    EXPECT_TRUE(has_values(pad(row, {2, 1}, PadMode::kCircular), {1, 2, 0, 1, 2, 0}));
    EXPECT_TRUE(has_values(topk(x, 1, 0).values, {3, 4, 5}));
    EXPECT_FLOAT_EQ(var(x, {0, 1}).item(), 3.5F);
  }
  const Tensor image = counting({1, 2, 2, 1}, device);
  EXPECT_TRUE(has_values(interpolate(image, {1, 4}, {SamplingMode::kLinear}), {1, 1.25F, 1.75F, 2}));
  EXPECT_TRUE(has_values(interpolate(image, {2, 3}), {0, 0, 1, 2, 2, 3}));
  EXPECT_TRUE(has_values(adaptive_avg_pool2d(image, {1, 3}), {1, 1.5F, 2}));
  EXPECT_TRUE(has_values(adaptive_max_pool2d(image, {2, 1}), {1, 3}));
  EXPECT_TRUE(has_values(max_pool2d(counting({1, 1, 3, 1}, device), {.size = {1, 2}, .ceil_mode = true}), {1, 2}));
  EXPECT_TRUE(is_close(avg_pool2d(image, {3, 2, 1, false, false}).values(), {1.5}, 1e-6));
  EXPECT_TRUE(has_values(
      grid_sample(image, Tensor::from_values({0, 0, 1, 0.5F}, {1, 1, 2, 2}, DType::kFloat32, device)), {1.5F, 1.5F}));
  EXPECT_TRUE(
      has_values(conv_transpose1d(counting({1, 2, 1}, device) + 1, counting({1, 1, 3}, device), {.stride = 2}, 1),
                 {0, 1, 2, 2, 4, 0}));
  EXPECT_TRUE(has_values(einsum("ii,...j->j...", {counting({2, 2}, device), counting({2, 2}, device)}), {0, 6, 3, 9}));
}

TEST_P(Indexing, SortIsStableAtAnyLength) {
  std::mt19937 random(1);
  for (const int64_t length : {1, 2, 7, 64, 301}) {
    Shape values(length);
    for (int64_t& value : values) value = static_cast<int64_t>(random() % 20);
    Shape order = arange(0, static_cast<double>(length)).integers();
    std::ranges::stable_sort(order, std::greater(), [&](int64_t i) { return values[i]; });
    EXPECT_EQ(sort(Tensor::from_integers(values, {length}, DType::kFloat16, device), 0, true).indices.integers(),
              order);
  }
}

TEST_P(Indexing, AnIndexOutOfRangeOrAnOverflowIsSeen) {
  const Tensor x = Tensor::full({2}, 6e4F, DType::kFloat16, device);
  const std::vector<std::function<Tensor()>> faults = {
      [&] { return index_select(x.to(DType::kInt64), 0, arange(2, 3, 1, device)); },
      [&] { return tanh(conv_transpose1d(reshape(x, {1, 2, 1}), reshape(x, {1, 1, 2}))); },
      [&] { return tanh(interpolate(reshape(pad(x, {1, 1}), {1, 4, 1}), {7}, {SamplingMode::kCubic})); },
      [&] { return slice(flip(matmul(expand(x, {2, 2}), x), {0}), 0, 0, 0); }};
  for (size_t i = 0; i < faults.size(); ++i) {
    const OverflowScope overflows(device);
    faults[i]().values();
    EXPECT_TRUE(overflows.reader()()) << i;
  }
}

// Each has a parameter before it, and a random weight on each of its results.
TEST_P(Indexing, GradientsAreRightAndEachOpIsCapturedAndExported) {
  struct Around : Module {
    explicit Around(std::function<Tensor(const Tensor&)> function) : op(std::move(function)) {}
    Tensor forward(const Tensor& x) override { return op(x * gain); }

    std::function<Tensor(const Tensor&)> op;
    Tensor gain = add_parameter("gain", random_normal({4, 5, 2}));
  };
  const auto from = [&](const Shape& shape) { return random_normal(shape, 0.5F).to(device); };
  const Tensor picks = Tensor::from_integers({1, -1, 1}, {3}, DType::kInt64, device);
  const auto each = [&](const Tensor& x) { return expand(reshape(picks, {1, 3, 1, 1}), {x.size(0), 3, 5, 2}); };
  const GruWeights cell{from({6, 10}), from({6, 2}), from({6}), from({6})};
  const Tensor filters = from({2, 3, 2, 3});
  const Tensor taps = from({2, 1, 3});
  using X = const Tensor&;
  const std::vector<std::function<Tensor(X)>> ops = {
      [&](X x) { return index_select(x, 2, picks) + sum(index_select(reshape(slice(x, 0, 0, 1), {4, 10}), 0, picks)); },
      [&](X x) { return gather(x, 1, each(x)); },
      [&](X x) { return scatter_add(x, 1, each(x), sin(slice(x, 1, 0, 3))); },
      [&](X x) { return scatter(x, 1, slice(each(x), 1, 0, 2), cos(slice(x, 1, 0, 2))); },
      [](X x) { return cumsum(erf(x), 1) + elu(x) * softplus(x) + floor(x.detach() * 0); },
      [](X x) { return sort(x, 2).values; },
      [](X x) { return slice(pad(flip(roll(x, 1, 1), {2}), {0, 0, 2, 1}, PadMode::kReflect), 2, 1, 8, 3); },
      [](X x) { return var(x, {1, 3}) + max_along(x, {1, 3}); },
      [](X x) { return einsum("bhwc,bhvc->bwv", {x, instance_norm(x)}); },
      [](X x) { return interpolate(x, {7, 3}, {SamplingMode::kCubic, false, true}); },
      [](X x) { return adaptive_avg_pool2d(x, {3, 2}) + max_pool2d(x, {{2, 4}, {1, 2}, 0, true}); },
      [](X x) { return grid_sample(x, x * 0.3F, {.mode = SamplingMode::kCubic, .padding = GridPadding::kReflection}); },
      [&](X x) {
        return conv_transpose2d(prelu(x, select(select(taps, 1, 0), 1, 0)), filters, {{2, 3}, {1, 0}, {1, 2}, 2},
                                {1, 2});
      },
      [&](X x) { return conv1d(select(x, 1, 0), taps, {.padding = 1, .groups = 2}); },
      [&](X x) { return gru(reshape(x, {-1, 4, 10}), cell).output; }};
  const ScratchFolder folder;
  for (size_t i = 0; i < ops.size(); ++i) {
    SCOPED_TRACE(i);
    Around model(ops[i]);
    model.to(device, Precision::kFp32);
    const Tensor x = from({2, 4, 5, 2});
    const Tensor weights = from(model(x).shape());
    const BatchLoss loss = [&] { return mean(model(x) * weights); };
    EXPECT_TRUE(gradients_are_right(model, loss));
    // grid_sample() counts the batch on the host.
    if (i != 11) {
      export_onnx(model, x, folder.path("op.onnx"));
      OnnxModel imported(folder.path("op.onnx"));
      imported.to(device, Precision::kFp32);
      EXPECT_TRUE(is_close(imported(x), model(x), 1e-5));
    }
    const std::vector<float> exact = model(x).values();
    model.to(device, Precision::kFp16);
    EXPECT_TRUE(is_close_overall(model(x.to(DType::kFloat16)).values(), exact, tolerance_of(Precision::kFp16)));
    Sgd optimizer(model, {.loss_scale = LossScaleOptions{.initial = 8}});
    CapturedStep step(device, [&] { optimizer.backward(loss()), optimizer.step(); });
    for (int call = 0; call < 4; ++call) step();
    EXPECT_EQ(optimizer.status().updates(), 4);
  }
}

TEST_P(Indexing, CrossEntropyForEachPixel) {
  const Tensor logits = random_normal({2, 3, 4, 5}).to(device);
  const Tensor labels = reshape(remainder(arange(0, 24, 1, device), arange(5, 6, 1, device)), {2, 3, 4});
  EXPECT_TRUE(
      is_close(cross_entropy(logits, labels), -mean(gather(log_softmax(logits), -1, unsqueeze(labels, -1))), 1e-6));
}

}  // namespace
}  // namespace mezzo
