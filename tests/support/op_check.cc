#include "mezzo/tests/support/op_check.h"
#include <algorithm>
#include <numeric>

namespace mezzo {
namespace {

struct Outcome {
  Tensor result;
  Tensor seed;
  Tensors gradients;
};

Outcome run(const OpCase& test, const Tensors& inputs, Device device, Precision precision) {
  const PrecisionScope scope(precision);
  Tensors leaves;
  for (const Tensor& input : inputs) leaves.push_back(require_grad(input.to(device)));
  Outcome outcome{test.op(leaves)};
  manual_seed(7);
  outcome.seed = random_normal(outcome.result.shape()).to(storage_type(precision)).to(outcome.result.dtype());
  backward(outcome.result, outcome.seed.to(device));
  for (const Tensor& leaf : leaves) outcome.gradients.push_back(grad(leaf));
  return outcome;
}

// Of every element of a small input, and of an even spread of a large one's.
void check_gradient(const OpCase& test, Arrays inputs, size_t which, const Outcome& outcome, double tolerance) {
  constexpr double kStep = 1e-6;
  const std::vector<float> seed = outcome.seed.values();
  const std::vector<float> gradient = outcome.gradients[which].values();
  const size_t stride = gradient.size() / 97 * 2 + 1;
  std::vector<float> actual;
  std::vector<double> expected;
  for (size_t i = (gradient.size() - 1) % stride; i < gradient.size(); i += stride) {
    const auto objective = [&, original = inputs[which].values[i]](double change) {
      inputs[which].values[i] = original + change;
      const reference::Array result = test.reference(inputs);
      inputs[which].values[i] = original;
      return std::inner_product(result.values.begin(), result.values.end(), seed.begin(), 0.0);
    };
    actual.push_back(gradient[i]);
    expected.push_back((objective(kStep) - objective(-kStep)) / (2 * kStep));
  }
  EXPECT_TRUE(is_close(actual, expected, tolerance)) << "gradient of input " << which;
}

}  // namespace

void check_op(const OpCase& test, Device device) {
  for (const Precision precision : supported(device)) {
    if (precision == Precision::kTf32 && !device.is_cuda()) continue;
    SCOPED_TRACE(name_of(precision));
    const double tolerance = tolerance_of(precision);
    Tensors inputs;
    for (const Tensor& input : test.inputs) {
      inputs.push_back(std::ranges::count(test.fp32_inputs, inputs.size()) > 0 ? input
                                                                               : input.to(storage_type(precision)));
    }
    const Arrays exact(inputs.begin(), inputs.end());
    const Outcome outcome = run(test, inputs, device, precision);
    EXPECT_TRUE(is_close(outcome.result.values(), test.reference(exact).values, tolerance));
    for (size_t i = 0; i < inputs.size(); ++i) check_gradient(test, exact, i, outcome, tolerance);
    if (!device.is_cuda()) continue;

    const Outcome on_cpu = run(test, inputs, Device::cpu(), precision);
    EXPECT_TRUE(is_close(outcome.result, on_cpu.result, tolerance)) << "against the CPU";
    for (size_t i = 0; i < inputs.size(); ++i) {
      EXPECT_TRUE(is_close(outcome.gradients[i], on_cpu.gradients[i], tolerance))
          << "gradient " << i << " against the CPU";
    }
  }
}

}  // namespace mezzo
