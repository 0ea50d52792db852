#pragma once

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// Takes over the adding up of leaves' gradients, so that it can pass a total on before backward has ended.
class LeafSink {
 public:
  virtual ~LeafSink() = default;
  // Once for each use of a leaf on the tape, before anything runs.
  virtual void expect(const Node& leaf) = 0;
  // Once for each of those. The gradient may be undefined, or still being computed on the side branch.
  virtual void deliver(const Node& leaf, const Tensor& gradient) = 0;
};

struct BackwardTarget {
  std::function<bool(const Node&)> takes;  // which leaves get a gradient; by default all
  Tensor scale;                            // on the device: what the seed was multiplied by, if anything
  LeafSink* sink = nullptr;
};

void backward_into(const BackwardTarget& target, const Tensor& output, const Tensor& seed);

// On whichever devices they are.
void add_to_totals(std::vector<Accumulation> accumulations);

}  // namespace mezzo
