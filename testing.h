#pragma once

// GoogleTest helpers for a model's NaN and overflow behaviour. They need no GPU. Each gives an AssertionResult:
//
//   FaultInjector faults(model, {{.layer = "conv1", .first_step = 3}});
//   faults.set_step(3);
//   EXPECT_TRUE(skips_cleanly(model, optimizer, step));

#include <gtest/gtest.h>

#include "mezzo/mezzo.h"

namespace mezzo {

// `step` runs one whole training step. These three call it once.

inline ::testing::AssertionResult skips_step(const Optimizer& optimizer, const std::function<void()>& step) {
  const int64_t before = optimizer.status().skipped_steps;
  step();
  if (optimizer.status().skipped_steps == before + 1) return ::testing::AssertionSuccess() << "the step was skipped";
  return ::testing::AssertionFailure() << "the step was not skipped";
}

// Weights, moments, running statistics, the schedule and Adam's count are bit-identical afterwards.
inline ::testing::AssertionResult keeps_state(const Module& model, const Optimizer& optimizer,
                                              const std::function<void()>& step) {
  const StateSnapshot before(model, optimizer);
  step();
  const std::vector<std::string> changed = before.differences({model, optimizer});
  if (changed.empty()) return ::testing::AssertionSuccess() << "nothing changed";
  return ::testing::AssertionFailure() << "these changed: " << ::testing::PrintToString(changed);
}

// Likewise for a model that has no optimizer, such as a teacher.
inline ::testing::AssertionResult keeps_state(const Module& model, const std::function<void()>& step) {
  const StateSnapshot before(model);
  step();
  const std::vector<std::string> changed = before.differences(StateSnapshot(model));
  if (changed.empty()) return ::testing::AssertionSuccess() << "nothing changed";
  return ::testing::AssertionFailure() << "these changed: " << ::testing::PrintToString(changed);
}

// skips_step() and keeps_state().
inline ::testing::AssertionResult skips_cleanly(const Module& model, const Optimizer& optimizer,
                                                const std::function<void()>& step) {
  ::testing::AssertionResult skipped = ::testing::AssertionSuccess();
  const ::testing::AssertionResult kept = keeps_state(model, optimizer, [&] { skipped = skips_step(optimizer, step); });
  return skipped ? kept : skipped;
}

inline ::testing::AssertionResult all_finite(const Tensor& tensor) {
  const Histogram histogram = histogram_of(tensor);
  if (histogram.all_finite()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << histogram.nans << " NaN and " << histogram.infinities << " inf in "
                                       << histogram.count;
}

// Its parameters and running statistics.
inline ::testing::AssertionResult all_finite(const Module& model) {
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      if (::testing::AssertionResult result = all_finite(tensor); !result) return result << " of " << name;
    }
  }
  return ::testing::AssertionSuccess();
}

// Every value of one batch's forward and backward pass. A failure says where it began.
inline ::testing::AssertionResult all_finite(Module& model, const BatchLoss& loss, float loss_scale = 1) {
  const std::optional<Blame> blame = find_blame(model, loss, loss_scale);
  return blame ? ::testing::AssertionFailure() << blame->message() : ::testing::AssertionSuccess();
}

// Limits on a relative L2 error. A gradient's is wider, because one rounding can flip a ReLU.
struct Fp32Tolerance {
  double activations = 0.01;
  double gradients = 0.1;
  float loss_scale = 1024;
};

// Every layer's output and gradients against an FP32 run of the same batch. NaN fails.
inline ::testing::AssertionResult matches_fp32(Module& model, const BatchLoss& loss,
                                               const Fp32Tolerance& tolerance = {}) {
  for (const TensorNumerics& tensor : measure_numerics(model, loss, tolerance.loss_scale).tensors) {
    if (tensor.error <= (tensor.kind == TensorKind::kActivation ? tolerance.activations : tolerance.gradients))
      continue;
    return ::testing::AssertionFailure() << tensor.layer << "'s " << name_of(tensor.kind) << " is off by "
                                         << tensor.error;
  }
  return ::testing::AssertionSuccess();
}

// Every parameter's gradient against finite differences, in FP32. NaN fails.
inline ::testing::AssertionResult gradients_are_right(Module& model, const BatchLoss& loss, double tolerance = 0.05) {
  for (const auto& [parameter, error] : gradient_errors(model, loss)) {
    if (!(error <= tolerance)) return ::testing::AssertionFailure() << parameter << "'s gradient is off by " << error;
  }
  return ::testing::AssertionSuccess();
}

// An ONNX file in 16 bits, on real inputs: no node overflows, and the outputs keep to the tolerance. A failure names
// the node.
inline ::testing::AssertionResult is_safe(const std::filesystem::path& model, const OnnxInputs& inputs,
                                          const ConversionOptions& options = {}) {
  const OnnxNumerics numerics = measure_numerics(model, inputs, options);
  return ::testing::AssertionResult(numerics.is_safe()) << numerics.verdict();
}

}  // namespace mezzo
