#pragma once

#include "mezzo/models/conversion/ranges.h"

namespace mezzo {

// The types and scales of a mixed-precision file.
struct PrecisionPlan {
  // As the precision table has it.
  PrecisionPlan(const InferenceGraph& of_net, const Ranges& of_ranges, const HalfFormat& of_format);

  // Whether some node makes or takes it in 16 bits.
  bool is_stored_narrow(int value) const;
  // With two bits of room.
  bool fits(int value) const {
    return std::ldexp(ranges.magnitudes[value].largest, rounding.exponents[value]) <= format.limit();
  }
  // Of the multiplications, in percent.
  double narrow_share() const;
  // It leaves a node that is wide already.
  void widen(int node, std::string reason);
  // Those whose values do not fit, or whose epsilon would be lost.
  void widen_for_range();

  const InferenceGraph& net;
  const Ranges& ranges;
  HalfFormat format;
  Rounding rounding;
  std::vector<bool> masks;  // for each value
  // The reasons, by node.
  std::map<int, std::string> rescaled;
  std::map<int, std::string> widened;
  std::map<int, std::string> mended;

 private:
  void widen_from_epsilon(int node, double epsilon);
};

}  // namespace mezzo
