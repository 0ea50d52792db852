#pragma once

#include <gtest/gtest.h>

#include <limits>

#include "mezzo/testing.h"

namespace mezzo {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// What one op may be off by: four roundings of the type, or FP32's error over a long sum.
double tolerance_of(Precision precision);

// Each element is within tolerance * (its own size + the root mean square of all). Anything not finite fails.
testing::AssertionResult is_close(const std::vector<float>& actual, const std::vector<double>& expected,
                                  double tolerance);
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance);

double distance_between(const std::vector<float>& a, const std::vector<float>& b);

// The norm of the difference is within tolerance * the expected norm: for results after many ReLUs, where a rounding
// can flip single elements. Anything not finite fails.
testing::AssertionResult is_close_overall(const std::vector<float>& actual, const std::vector<float>& expected,
                                          double tolerance);

testing::AssertionResult has_values(const Tensor& actual, const std::vector<float>& expected);

// `work` throws an E whose message has all of `words`.
template <class E = InvalidInput>
testing::AssertionResult refuses(const std::function<void()>& work, const std::vector<std::string>& words) {
  try {
    work();
  } catch (const E& error) {
    for (const std::string& word : words) {
      if (std::string(error.what()).find(word) == std::string::npos) {
        return testing::AssertionFailure() << "'" << word << "' is not in: " << error.what();
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

bool is_finite_throughout(const std::vector<float>& values);

}  // namespace mezzo
