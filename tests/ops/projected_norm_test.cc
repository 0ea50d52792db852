// A widening 1x1 convolution and its batch norm, where the GPU never stores the tensor between them.

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/sm90/streaming.h"
#include "mezzo/tests/support/parts.h"

namespace mezzo {
namespace {

constexpr ExecutionOptions kProjecting{.deterministic = true, .recompute_from = 0};
constexpr ExecutionOptions kOpByOp{.deterministic = true, .fuse = false};

class ProjectedNormOnGpu : public OnGpu {
 protected:
  void SetUp() override {
    OnGpu::SetUp();
    const ConvGeometry example{1, {64, 1, 1, 0, 1}, {64, 1, 1, 0, 1}, 64, 128, 1};
    if (!IsSkipped() && !can_stream({ConvPass::kForward, example, DType::kFloat16, device}))
      GTEST_SKIP() << "it takes compute capability 9.0";
  }
};

// Its entry on the tape has the filters as a fifth input.
bool is_projected(const Tensor& y) { return y.impl().node->inputs.size() == 5; }

struct Widening {
  enum Way : uint8_t { kExact, kStored, kProjected };

  // Each gradient, the result and the running statistics, from inputs that fit the narrow type. The exact way comes
  // first. It is in FP32, and takes the means off x, which changes only the running mean.
  std::vector<std::vector<float>> run(Device device, Way way) {
    manual_seed(2);
    const ExecutionScope execution(way == kProjected ? kProjecting : kOpByOp);
    const PrecisionScope scope(way == kExact ? Precision::kFp32 : precision);
    const auto rounded = [&](const Tensor& x) { return x.to(storage_type(precision)).to(DType::kFloat32).to(device); };
    const int64_t in = of_x[3];
    std::vector<float> means(in);
    for (int64_t i = 0; i < in; i += 2) means[i] = mean;
    const Tensor shift = Tensor::from_values(means, {1, 1, 1, in}, DType::kFloat32, device);
    const Tensor input = rounded(relu(random_normal(of_x)).to(device) + shift);
    Parts parts{device};
    const Tensor x = parts.keep(way == kExact ? input - shift : input);
    const Tensor filters = parts.keep(rounded(random_normal({out, 1, 1, in}, 0.1F)));
    BatchNormOptions options{.running_mean = Tensor::zeros({out}, DType::kFloat32, device),
                             .running_variance = Tensor::zeros({out}, DType::kFloat32, device)};
    const Tensor y = parts.batch_norm(conv2d(x, filters, {.stride = stride}), options);
    EXPECT_EQ(is_projected(y), way == kProjected);
    if (way == kExact) {
      // A gradient with a mean and a share of y, both of which the norm must take out.
      seed = rounded((random_normal(y.shape()).to(device) + y.detach() * 0.5F + 0.1F) * gradient);
      options.running_mean = options.running_mean + conv2d(shift, filters.detach()).view({out}) * options.momentum;
    }
    backward(y, seed.to(y.dtype()));
    std::vector<std::vector<float>> all = parts.gradients();
    all.insert(all.end(), {y.values(), options.running_mean.values(), options.running_variance.values()});
    return all;
  }

  Shape of_x;
  int64_t out;
  int64_t stride;
  Precision precision;
  float mean;      // of every second channel of x
  float gradient;  // its size
  Tensor seed;
};

// A large mean costs the filters' gradient some digits either way, and the stored product costs all the others too.
TEST_F(ProjectedNormOnGpu, ErrsByAFewRoundingsHoweverLargeAChannelsMean) {
  for (Widening of : {Widening{{5, 37, 41, 64}, 256, 1, Precision::kFp16, 0, 1},
                      {{5, 37, 41, 64}, 128, 1, Precision::kFp16, 200, 1},
                      {{5, 37, 41, 64}, 192, 1, Precision::kFp16, 3, 1e-3F},
                      {{4, 65, 70, 128}, 256, 2, Precision::kBf16, 30, 1e-20F},
                      {{6, 33, 35, 192}, 448, 1, Precision::kFp16, 30, 1},
                      {{4, 64, 65, 512}, 1024, 1, Precision::kFp16, 1, 1},
                      {{64, 56, 56, 64}, 128, 1, Precision::kFp16, 10, 0.1F}}) {
    SCOPED_TRACE(testing::Message() << of.out << " channels and a mean of " << of.mean);
    const auto exact = of.run(device, Widening::kExact);
    const auto stored = of.run(device, Widening::kStored);
    const auto projected = of.run(device, Widening::kProjected);
    for (size_t i = 0; i < exact.size(); ++i) {
      const double size = distance_between(exact[i], std::vector<float>(exact[i].size()));
      const double of_stored = distance_between(stored[i], exact[i]) / size;
      ASSERT_TRUE(std::isfinite(of_stored)) << "tensor " << i;
      EXPECT_TRUE(is_close_overall(projected[i], exact[i], tolerance_of(of.precision) + (i == 1 ? of_stored : 0)))
          << "tensor " << i;
    }
  }
}

Tensor conv_and_norm(Parts& parts, const Tensor& x, int64_t out, int64_t filter = 1, int64_t stride = 1) {
  const float deviation = 1 / std::sqrt(static_cast<float>(filter * filter * x.size(3)));
  const Tensor filters = parts.leaf({out, filter, filter, x.size(3)}, deviation);
  return parts.batch_norm(conv2d(x, filters, {.stride = stride, .padding = filter / 2}));
}

Tensor bottleneck(Parts& parts, const Tensor& x, int64_t width, int64_t out, int64_t stride = 1) {
  const Tensor narrow = relu(conv_and_norm(parts, relu(conv_and_norm(parts, x, width)), width, 3, stride));
  const Tensor branch = conv_and_norm(parts, narrow, out);
  EXPECT_EQ(is_projected(branch), execution().fuse);
  return relu(branch + (out == x.size(3) ? x : conv_and_norm(parts, x, out, 1, stride)));
}

// The result, and then each gradient.
std::vector<std::vector<float>> run_blocks(const Expression& blocks, const ExecutionOptions& options, Device device,
                                           float in_seed = 1) {
  manual_seed(4);
  const ExecutionScope execution(options);
  const PrecisionScope precision(Precision::kFp16);
  Parts parts{device};
  const Tensor y = blocks(parts, parts.keep(random_normal({4, 48, 46, 64}).to(DType::kFloat16)));
  std::vector<float> seed = random_normal(y.shape(), 0.1F).values();
  seed.back() *= in_seed;
  backward(y, Tensor::from_values(seed, y.shape(), y.dtype(), device));
  std::vector<std::vector<float>> all = parts.gradients();
  all.insert(all.begin(), y.values());
  return all;
}

TEST_F(ProjectedNormOnGpu, AgreesWithTheSeparateOpsWhateverFollowsIt) {
  const Expression all[] = {
      [](Parts& parts, const Tensor& x) { return bottleneck(parts, bottleneck(parts, x, 64, 128), 64, 128); },
      [](Parts& parts, const Tensor& x) { return bottleneck(parts, bottleneck(parts, x, 64, 128), 64, 256, 2); },
      // These shortcuts store their products, and their gradients are still added without the zeros.
      [](Parts& parts, const Tensor& x) { return bottleneck(parts, bottleneck(parts, x, 64, 128), 64, 192, 2); },
      [](Parts& parts, const Tensor& x) { return bottleneck(parts, slice(x, 2, 0, 45), 64, 128, 2); },
      [](Parts& parts, const Tensor& x) {
        const Tensor y = relu(conv_and_norm(parts, x, 64));
        const Tensor branch = conv_and_norm(parts, y, 128, 3, 2);
        return relu(branch + conv_and_norm(parts, y, 128, 1, 2));
      },
      [](Parts& parts, const Tensor& x) { return conv_and_norm(parts, x, 128, 1, 2); },
      [](Parts& parts, const Tensor& x) { return relu(conv_and_norm(parts, x, 128)); },
      [](Parts& parts, const Tensor& x) { return silu(conv_and_norm(parts, x, 128)); },
      [](Parts& parts, const Tensor& x) {
        const Tensor y = conv_and_norm(parts, x, 128);
        const Tensor sum = conv_and_norm(parts, x, 128) + y;
        return relu(drop_path(conv_and_norm(parts, x, 128), 0.3F) + sum) * sigmoid(y);
      }};
  for (const Expression& blocks : all) {
    SCOPED_TRACE(&blocks - all);
    const auto expected = run_blocks(blocks, kOpByOp, device);
    const auto actual = run_blocks(blocks, kProjecting, device);
    // One path rounds the product and the other does not, so each ReLU behind it flips some elements in 10,000.
    for (size_t i = 0; i < actual.size(); ++i)
      EXPECT_TRUE(is_close_overall(actual[i], expected[i], i == 0 ? 0.003 : 0.08)) << "tensor " << i;
    for (const float bad : {kNan, kInf})
      EXPECT_FALSE(std::ranges::all_of(run_blocks(blocks, kProjecting, device, bad), is_finite_throughout));
  }
}

TEST_F(ProjectedNormOnGpu, SeesTheOverflowOfAProductThatItNeverStores) {
  const ExecutionScope execution(kProjecting);
  const PrecisionScope precision(Precision::kFp16);
  for (const float last : {1023.0F, 1024.0F, -1024.0F, -kInf, kNan}) {
    std::vector<float> values = random_normal({3, 30, 30, 64}).values();
    std::fill(values.end() - 64, values.end(), last);
    Parts parts{device};
    const Tensor x = parts.keep(Tensor::from_values(values, {3, 30, 30, 64}, DType::kFloat16));
    const OverflowScope scope(device);
    const Tensor y = parts.batch_norm(conv2d(x, Tensor::full({128, 1, 1, 64}, 1, DType::kFloat16, device)));
    ASSERT_TRUE(is_projected(y));
    relu(y + Tensor::zeros(y.shape(), y.dtype(), device)).values();
    EXPECT_EQ(scope.reader()(), last != 1023) << last;
  }
}

}  // namespace

}  // namespace mezzo
