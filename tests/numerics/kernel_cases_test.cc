#include <bit>
#include <cmath>
#include <numeric>

#include "mezzo/tests/support/on_device_and_path.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(KernelCase);

// From the format's definition. The pattern of infinity gives 65536, which is where rounding sees it.
float value_of_half(int bits) {
  const int exponent = bits >> 10;
  return std::ldexp(static_cast<float>((bits & 1023) + (exponent > 0 ? 1024 : 0)), std::max(exponent, 1) - 25);
}

TEST_P(KernelCase, FloatToHalf) {
  constexpr int kInfinity = 0x7C00;
  std::vector<float> inputs;
  std::vector<uint16_t> expected;
  const auto add = [&](float value, int bits) {
    inputs.insert(inputs.end(), {value, -value});
    expected.insert(expected.end(), {static_cast<uint16_t>(bits), static_cast<uint16_t>(bits | 0x8000)});
  };
  for (int bits = 0; bits < kInfinity; ++bits) {
    const float midpoint = std::midpoint(value_of_half(bits), value_of_half(bits + 1));
    add(value_of_half(bits), bits);
    add(std::nextafter(midpoint, 0.0F), bits);
    add(midpoint, bits + bits % 2);
    add(std::nextafter(midpoint, kInf), bits + 1);
  }
  add(kInf, kInfinity);
  const Tensor x = Tensor::from_values(inputs, {std::ssize(inputs)}, DType::kFloat32, device);
  std::vector<uint16_t> actual(inputs.size());
  result_of([&] { return x.to(DType::kFloat16); }).read_bytes(actual.data());
  EXPECT_TRUE(actual == expected);
  EXPECT_TRUE(has_values(half({65519, 65520, 0x1p-24F, 0x1p-25F}, {4}), {65504, kInf, 0x1p-24F, 0}));

  // Nine of each, so that whole packs and the element left over both see it.
  for (const uint32_t payload : {0x7FC00000U, 0x7F800001U, 0xFF801000U}) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      const Tensor nans = Tensor::from_values(std::vector(9, std::bit_cast<float>(payload)), {9}, dtype, device);
      for (const float value : nans.values()) EXPECT_TRUE(std::isnan(value));
    }
  }
}

TEST_P(KernelCase, MatmulAccumulator) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor row = filled({1, 4096}, 1, dtype);
    const Tensor image = filled({1, 8, 8, 64}, 1, dtype);
    EXPECT_TRUE(has_values(result_of([&] { return matmul(row, reshape(row, {-1, 1})); }), {4096}));
    EXPECT_TRUE(has_values(result_of([&] { return conv2d(image, image); }), {4096}));
    EXPECT_TRUE(has_values(result_of([&] { return sum(row); }), {4096}));
    EXPECT_TRUE(has_values(result_of([&] { return global_avg_pool(reshape(row, {1, 64, 64, 1}) * 32768); }), {32768}));

    const Tensor weight = require_grad(filled({1, 1, 1, 1}, 1, dtype));
    const auto weight_gradient = [&] {
      grad(weight).fill(0);
      backward(sum(conv2d(reshape(row, {1, 64, 64, 1}), weight)));
      return grad(weight);
    };
    EXPECT_TRUE(has_values(result_of(weight_gradient), {4096}));
  }
}

// Tensor Cores add 16 products at once, and sums of ones then stay exact even in FP16. These overflow it on the way.
TEST_P(KernelCase, MatmulPartialSumsPassFp16sRange) {
  for (const auto [side, inner] : {std::pair<int64_t, int64_t>{1, 4096}, {8, 1 << 17}, {64, 16'384}, {256, 64}}) {
    std::vector<float> values(inner * side, 256);
    std::fill(values.begin() + inner * side / 2, values.end(), -256.0F);
    const Tensor a = filled({side, inner}, 256, DType::kFloat16);
    const Tensor b = half(values, {inner, side});
    EXPECT_TRUE(has_values(result_of([&] { return matmul(a, b); }), std::vector<float>(side * side)));
  }
}

TEST_P(KernelCase, OldOutput) {
  const Tensor two = half({2}, {1, 1, 1, 1});
  const Tensor three = half({3}, {1, 1, 1, 1});
  const auto after_nan = [&](const std::function<Tensor()>& product) {
    return result_of([&] {
      filled({1 << 16}, kNan, DType::kFloat16);  // the allocator hands this memory out next
      return product();
    });
  };
  EXPECT_TRUE(has_values(after_nan([&] { return matmul(two, reshape(three, {1, 1})); }), {6}));
  EXPECT_TRUE(has_values(after_nan([&] { return conv2d(two, three); }), {6}));
}

class NormCase : public OnDeviceAndPath {
 protected:
  // The output and the biased variance of one channel, with and without a convolution that takes the sums.
  void check(const std::vector<float>& channel, float epsilon, const std::vector<double>& output,
             double variance) const {
    const int64_t count = std::ssize(channel);
    const Tensor x = half(channel, {1, count, 1, 1});
    const Tensor spread = filled({8, 1, 1, 1}, 1, DType::kFloat16);
    for (const int64_t channels : {1, 8}) {
      const Tensor one = filled({channels}, 1);
      const Tensor shift = filled({channels}, 0.5);
      const BatchNormOptions options{true, one.clone(), one.clone(), 1, epsilon};
      const std::vector<float> all =
          result_of([&] { return batch_norm(channels == 1 ? x : conv2d(x, spread), one, shift, options); }).values();
      for (size_t i = 0; i < output.size(); ++i) EXPECT_NEAR(all[i * channels], output[i] + 0.5, 1e-6);
      const double unbiased = variance * static_cast<double>(count) / static_cast<double>(count - 1);
      EXPECT_NEAR(options.running_variance.values().back(), unbiased, unbiased * 1e-3);
    }
  }

  static std::vector<float> alternating(float first, float second) {
    std::vector<float> values(65'536, first);
    for (size_t i = 1; i < values.size(); i += 2) values[i] = second;
    return values;
  }
};
MEZZO_RUN_ON(NormCase, "cpu_eager", "cpu_replayed", "cuda_eager", "cuda_replayed");

TEST_P(NormCase, VarianceOverflow) { check({300, -300}, 1e-5F, {1, -1}, 90'000); }
TEST_P(NormCase, VarianceCancellation) { check(alternating(4096, 4100), 1e-5F, {-1, 1}, 4); }
TEST_P(NormCase, SmallEpsilon) { check(std::vector(999, 33.3F), 1e-12F, {0, 0}, 0); }

// The worst case of the one-pass sums is just short of the ratio at which a channel is measured again.
TEST_P(NormCase, VarianceAtEveryRatioOfMeanToDeviation) {
  for (const float ratio : {1.0F, 15.75F, 16.25F, 200.0F})
    check(alternating(3 * ratio - 3, 3 * ratio + 3), 1e-5F, {-1, 1}, 9);
}

TEST_P(KernelCase, Softmax) {
  const Tensor logits = half({60'000, 60'000, -60'000}, {1, 3});
  const Tensor label = Tensor::from_labels({2}, device);
  EXPECT_TRUE(has_values(result_of([&] { return softmax(logits); }), {0.5, 0.5, 0}));
  EXPECT_NEAR(result_of([&] { return cross_entropy(logits, label); }).item(), 120'000.69, 0.01);
}

TEST_P(KernelCase, Mask) {
  const Tensor logits = half({1, 2}, {2});
  for (const float masked : {-1e9F, -kInf}) {
    const Tensor mask = Tensor::from_values({0, masked}, {2}, DType::kFloat32, device);
    EXPECT_TRUE(has_values(result_of([&] { return softmax(logits + mask); }), {1, 0}));
    EXPECT_TRUE(has_values(result_of([&] { return masked_softmax(logits, mask); }), {1, 0}));
    const Tensor throughout = filled({2}, masked);
    EXPECT_TRUE(has_values(result_of([&] { return masked_softmax(logits, throughout); }), {0, 0}));
  }
}

TEST_P(KernelCase, LossSum) {
  const Tensor logits = filled({16'384, 1000}, 0, DType::kFloat16);
  const Tensor labels = filled({16'384}, 0, DType::kInt32);
  EXPECT_NEAR(result_of([&] { return cross_entropy(logits, labels); }).item(), 6.9078, 1e-4);
}

TEST_P(KernelCase, HiddenNan) {
  for (const int64_t channels : {1, 8}) {
    const Tensor one = filled({channels}, 1);
    const auto norm = [&](const Tensor& x) { return batch_norm(x, one, one, {false, one, one}); };
    const Tensor clean = filled({1, 3, 3, channels}, -5, DType::kFloat16);
    const std::function<Tensor(const Tensor&)> ops[] = {
        relu,
        gelu,
        silu,
        sigmoid,
        softmax,
        [](const Tensor& x) { return max_pool2d(x, {3}); },
        [&](const Tensor& x) { return relu(norm(x)); },
        [&](const Tensor& x) { return relu(norm(x) + clean); },
        [&](const Tensor& x) { return relu(norm(clean) + x); },
        [&](const Tensor& x) { return max_pool2d(relu(norm(x)), {3, 2}); }};
    for (int64_t position = 0; position < 9; ++position) {
      std::vector<float> values(9 * channels, -5);
      values[position * channels] = kNan;
      const Tensor x = half(values, clean.shape());
      for (const auto& op : ops) {
        EXPECT_TRUE(std::isnan(result_of([&] { return sum(op(x)); }).item()))
            << "op " << &op - ops << ", position " << position;
      }
    }
  }
}

// A ReLU lets the gradient of a NaN through. It turns -inf into 0, so there the weight's gradient must show the fault.
TEST_P(KernelCase, HiddenNanInBackward) {
  for (const int64_t channels : {1, 8}) {
    const Tensor one = filled({channels}, 1);
    const Tensor zeros = filled({1, 2, 2, channels}, 0, DType::kFloat16);
    const auto gradient = [&](float bad, bool residual, bool of_weight) {
      std::vector<float> values(4 * channels, -5);
      values[0] = bad;
      const Tensor x = half(values, zeros.shape());
      const Tensor leaf = require_grad(one.clone());
      const auto work = [&] {
        grad(leaf).fill(0);
        const auto norm = [&] {
          return batch_norm(x, of_weight ? leaf : one, of_weight ? one : leaf, {false, one, one});
        };
        backward(sum(residual ? relu(norm() + zeros) : relu(norm())));
        return grad(leaf);
      };
      return result_of(work).values()[0];
    };
    for (const bool residual : {false, true}) {
      EXPECT_EQ(gradient(kNan, residual, false), 1);
      EXPECT_TRUE(std::isnan(gradient(-kInf, residual, true)));
    }
  }
}

TEST_P(KernelCase, LargeTensors) {
  // 4 GiB of address space. The CPU never touches it, so the test costs no real memory there.
  const Tensor x = Tensor::empty({2, 1 << 14, (1 << 13) + 1, 8}, DType::kFloat16, device);
  const Tensor tail = x.view({8}, x.numel() - 8);
  EXPECT_TRUE(refuses([&] { max_pool2d(x); }, {"too large"}));
  if (device.is_cuda()) x.fill(0);
  tail.fill(3);
  EXPECT_TRUE(has_values(result_of([&] { return sum(tail); }), {24}));
  if (!device.is_cuda()) return;

  const auto last_of = [&](const std::function<Tensor()>& op) {
    return result_of([&] { return op().view({8}, x.numel() - 8); }).values().back();
  };
  const Tensor one = filled({8}, 1);
  EXPECT_EQ(result_of([&] { return sum(x); }).item(), 24);
  EXPECT_EQ(last_of([&] { return relu(x + cast(one, x.dtype())); }), 4);
  EXPECT_NEAR(last_of([&] { return relu(batch_norm(x, one, one, {.epsilon = 1}) + x); }), 7, 1e-2);
  EXPECT_EQ(last_of([&] { return conv2d(x, filled({8, 1, 1, 8}, 1, x.dtype())); }), 24);
  const Tensor filters = filled({64, 1, 1, 64}, 1, x.dtype());
  const ExecutionScope ours_first({.deterministic = true, .conv_kernels = ConvKernels::kMezzo});
  const Tensor deep = x.view({2, (1 << 13) + 1, 1 << 11, 64});
  EXPECT_EQ(last_of([&] { return conv2d(deep, filters); }), 24);
  EXPECT_EQ(last_of([&] { return matmul(x, filled({8, 8}, 1, x.dtype())); }), 24);
}

}  // namespace

}  // namespace mezzo
