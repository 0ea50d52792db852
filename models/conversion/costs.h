#pragma once

#include "mezzo/models/conversion/simulation.h"

namespace mezzo {

// The relative L2 errors of a node's own results and of the model's outputs, if that node alone rounded.
struct NodeCost {
  double error = 0;
  double cost = 0;
};

// For all nodes at once, in the time of about ten runs. A cost is an estimate: the node's error, weighed by the
// gradient of a random projection of the outputs.
std::vector<NodeCost> costs_of(const InferenceGraph& net, const Rounding& rounding, const OnnxValues& batch);

}  // namespace mezzo
