#pragma once

#include "mezzo/framework/runtime/overflow_flag.h"
#include "mezzo/ops/elementwise/rules.h"

namespace mezzo {

enum class MapResult : uint8_t { kValue, kGradientOfA, kGradientOfB };

// Tells an overflow from a mask's -inf.
struct MapWatch {
  // What masks of "the lowest number" hold in FP16. One that is added to any negative score gives -inf.
  static constexpr float kLowest = -65504;

  MEZZO_PORTABLE bool sees(float a, float b, float stored) const {
    if ((checks_a && !is_finite(a)) || (checks_b && !is_finite(b))) return true;
    if (is_finite(stored) || !is_finite(a) || !is_finite(b)) return false;
    const bool is_masked = makes_mask || (adds_mask_a && a <= kLowest) || (adds_mask_b * b <= kLowest);
    return !(is_masked && stored < 0);
  }

  // For an operand that is unchecked.
  bool checks_a = false;
  bool checks_b = false;
  // No parameter lies behind it, and it is how masks are made: a logarithm, a huge factor, or a sum of two.
  bool makes_mask = false;
  // No parameter lies behind that operand of a sum. For b it is the sign that it is added with, else 0.
  bool adds_mask_a = false;
  float adds_mask_b = 0;
};

struct MapRule {
  MEZZO_PORTABLE float at(float first, float second, float third) const {
    if (result == MapResult::kValue) return value_of(op, first, second, third);
    return result == MapResult::kGradientOfA ? gradient_of_a(op, first, second, c, third)
                                             : gradient_of_b(op, first, second, third);
  }

  Op op;
  MapResult result = MapResult::kValue;
  // These stand in for operands that are undefined.
  float b = 0;
  float c = 0;
};

// An operand that is shorter than `out` repeats.
struct Map {
  MapRule rule;
  Tensor a;
  Tensor b;
  Tensor third;  // c for a value, and dy for a gradient
  Tensor out;
  MapWatch watch;  // of a value
};

// Computes in FP32 and rounds once.
void map_elements(Cpu, const Map& map);
void map_elements(Cuda, const Map& map);

}  // namespace mezzo
