#include "mezzo/tests/support/compare.h"
#include <cmath>

namespace mezzo {

double tolerance_of(Precision precision) {
  if (precision == Precision::kFp32) return 2e-5;
  return precision == Precision::kBf16 ? 0x1p-6 : 0x1p-9;
}

testing::AssertionResult is_close(const std::vector<float>& actual, const std::vector<double>& expected,
                                  double tolerance) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  double squares = 0;
  for (const double value : expected) squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(expected.size()));
  for (size_t i = 0; i < actual.size(); ++i) {
    if (!std::isfinite(typical) ||
        !(std::abs(actual[i] - expected[i]) <= tolerance * (std::abs(expected[i]) + typical))) {
      return testing::AssertionFailure() << "element " << i << " of " << actual.size() << " is " << actual[i]
                                         << ", not " << expected[i] << "; typical size " << typical;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (actual.shape() != expected.shape()) return testing::AssertionFailure() << "the shapes differ";
  const std::vector<float> values = expected.values();
  return is_close(actual.values(), {values.begin(), values.end()}, tolerance);
}

double distance_between(const std::vector<float>& a, const std::vector<float>& b) {
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += std::pow(static_cast<double>(a[i]) - b.at(i), 2);
  return std::sqrt(squares);
}

testing::AssertionResult is_close_overall(const std::vector<float>& actual, const std::vector<float>& expected,
                                          double tolerance) {
  if (actual.size() != expected.size())
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  const double error = distance_between(actual, expected);
  const double size = distance_between(expected, std::vector<float>(expected.size()));
  if (std::isfinite(size) && error <= tolerance * size) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the relative error is " << error / size;
}

testing::AssertionResult has_values(const Tensor& actual, const std::vector<float>& expected) {
  if (actual.values() == expected) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it holds " << testing::PrintToString(actual.values());
}

bool is_finite_throughout(const std::vector<float>& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

}  // namespace mezzo
