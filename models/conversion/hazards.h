#pragma once

#include "mezzo/models/conversion/ranges.h"

namespace mezzo {

// What the graph shows to be a danger, whether or not the inputs at hand bring it out.

// For each value, whether it carries a huge constant to a softmax, as a mask of -3.4e38 does.
std::vector<bool> find_masks(const InferenceGraph& net, const Ranges& ranges);

// The small number that keeps this node's result from 0, if the format would lose it at that scale.
std::optional<double> lost_epsilon(const InferenceGraph& net, int node, const std::vector<int>& exponents,
                                   const HalfFormat& format);

}  // namespace mezzo
