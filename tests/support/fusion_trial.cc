#include "mezzo/tests/support/fusion_trial.h"

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"

namespace mezzo {
namespace {

struct TrialOutcome {
  std::vector<std::vector<float>> tensors;  // the result, and each gradient
  bool overflowed;

  bool is_finite(size_t i) const { return is_finite_throughout(tensors[i]); }
};

TrialOutcome outcome_of(const FusionTrial& trial, const Expression& expression, const ExecutionOptions& options) {
  manual_seed(5);
  const ExecutionScope execution(options);
  PrecisionPolicy policy{trial.precision};
  // These products are too small to run in FP8 without an override.
  if (trial.precision == Precision::kFp8)
    policy.overrides = {{Op::kLinear, Precision::kFp8}, {Op::kMatmul, Precision::kFp8}};
  const PrecisionScope scope(policy);
  const OverflowScope overflows(trial.device);
  const auto draw = [&](const Shape& sizes, DType dtype, float last) {
    std::vector<float> values = random_normal(sizes).values();
    values.back() = last;
    return Tensor::from_values(values, sizes, dtype, trial.device);
  };
  Parts parts{trial.device};
  const Tensor x = parts.keep(draw(trial.shape, DType::kFloat32, trial.in_input));
  const Tensor y = expression(parts, parts.linear(x, trial.shape.back()));
  if (y.numel() > 1) check_if_unchecked(y);
  backward(y, draw(y.shape(), y.dtype(), trial.in_seed));
  TrialOutcome outcome{{y.values()}, overflows.reader()()};
  std::ranges::move(parts.gradients(), std::back_inserter(outcome.tensors));
  return outcome;
}

}  // namespace

void FusionTrial::check(const Expression& expression, std::span<const ExecutionOptions> variants,
                        double tolerance) const {
  const ExecutionOptions unfused{.deterministic = true, .fuse = false};
  const TrialOutcome expected = outcome_of(*this, expression, unfused);
  for (const ExecutionOptions& fused : variants) {
    SCOPED_TRACE(testing::Message() << name_of(precision) << ", variant " << &fused - variants.data());
    const TrialOutcome actual = outcome_of(*this, expression, fused);
    EXPECT_FALSE(actual.overflowed);
    for (size_t i = 0; i < expected.tensors.size(); ++i)
      EXPECT_TRUE(is_close_overall(actual.tensors.at(i), expected.tensors[i], tolerance)) << "tensor " << i;
    if (storage_type(precision) != DType::kFloat16) continue;

    for (const float bad : {kNan, kInf, -kInf}) {
      for (const FusionTrial& trial :
           {FusionTrial{device, precision, shape, bad}, {device, precision, shape, 1, bad}}) {
        const TrialOutcome plain = outcome_of(trial, expression, unfused);
        const TrialOutcome joined = outcome_of(trial, expression, fused);
        EXPECT_TRUE(joined.overflowed || std::isfinite(trial.in_input));
        for (size_t i = 0; i < plain.tensors.size(); ++i)
          EXPECT_EQ(joined.is_finite(i), plain.is_finite(i)) << "tensor " << i << " with " << bad;
      }
    }
  }
}

}  // namespace mezzo
