// The GPU's depthwise kernels that take in a batch norm, against the CPU's separate passes.

#include "mezzo/ops/fusion/normalized_depthwise.h"

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

using NormalizedDepthwiseOnGpu = OnGpu;

void expect_same_sums(const WithSums& actual, const WithSums& expected, double tolerance) {
  EXPECT_TRUE(is_close(actual.values, expected.values, tolerance));
  for (const int kind : {0, 1}) {
    const auto totals = [&](const WithSums& of) {
      return select(sum_along(of.partial_sums.to(Device::cpu()), 0), 0, kind);
    };
    EXPECT_TRUE(is_close(totals(actual), totals(expected), tolerance)) << "sums of kind " << kind;
  }
}

void check_normalized(const Shape& shape, int64_t filter, int64_t stride, Op activation, Precision precision,
                      Device device) {
  SCOPED_TRACE(testing::Message() << testing::PrintToString(shape) << ", filter " << filter << ", stride " << stride
                                  << ", " << name_of(activation));
  const int64_t channels = shape[3];
  const auto axis = [&](int64_t length) { return ConvAxis{length, filter, stride, filter / 2, 1}; };
  const ConvGeometry geometry{shape[0], axis(shape[1]), axis(shape[2]), channels, channels, channels};
  const DType dtype = storage_type(precision);
  const Tensor x = random_normal(shape, 2).to(dtype);
  const Tensor coefficients = random_normal({kCoefficientRows, channels});
  const Tensor weight = random_normal(geometry.weight_shape()).to(dtype);
  const Tensor dy = random_normal(geometry.y_shape()).to(dtype);

  const Tensor activated = normalize(Cpu{}, {.x = x, .coefficients = coefficients, .activation = activation}).values;
  const auto on_cpu = [&](ConvPass pass) {
    return convolve(Cpu{}, {pass, geometry, dtype, Device::cpu(), false, activated, weight, dy}).values;
  };
  const BackwardEpilogue epilogue{.x = x, .coefficients = coefficients, .always_store = true, .activation = activation};
  const NormalizedDepthwise task{geometry, x.to(device), coefficients.to(device), activation, weight.to(device)};
  const double tolerance = tolerance_of(precision);
  if_cuda(device, [&](auto cuda) {
    expect_same_sums(convolve_normalized(cuda, task), sum_moments(Cpu{}, on_cpu(ConvPass::kForward)), tolerance);
    const DepthwiseGradients gradients = send_back_normalized(cuda, task, dy.to(device));
    expect_same_sums(gradients.g, run_backward_epilogue(Cpu{}, on_cpu(ConvPass::kInputGradient), epilogue), tolerance);
    EXPECT_TRUE(is_close(gradients.of_weight, on_cpu(ConvPass::kWeightGradient), tolerance));
  });
}

TEST_F(NormalizedDepthwiseOnGpu, MatchesTheCpu) {
  constexpr Op kActivations[] = {Op::kRelu, Op::kRelu6, Op::kHardSwish, Op::kSilu, Op::kGelu, Op::kGeluTanh};
  size_t turn = 0;
  // One pixel, ragged strips, rows that are cut into pieces, and several rounds of pieces.
  for (const Shape& shape : {Shape{3, 1, 1, 8}, {2, 6, 17, 72}, {2, 31, 16, 16}, {3, 28, 9, 200}, {300, 3, 15, 520}}) {
    for (const int64_t filter : {3, 5}) {
      for (const int64_t stride : {1, 2}) {
        const bool in_bf16 = ++turn % 3 == 0 && supports(device, Precision::kBf16);
        check_normalized(shape, filter, stride, kActivations[(turn + turn / 6) % 6],
                         in_bf16 ? Precision::kBf16 : Precision::kFp16, device);
      }
    }
  }
}

}  // namespace
}  // namespace mezzo
