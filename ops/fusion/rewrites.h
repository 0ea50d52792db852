#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/origin.h"

namespace mezzo {

// matmul(softmax(matmul(q, transposed k) * scale + mask), v) as attention(), if that is what the two inputs of the
// second matmul are. The scale and the mask are optional, and casts may stand anywhere.
std::vector<Tensor> rewrite_attention(const std::vector<Tensor>& inputs);

// Queries, keys and values that three linear layers make of one input, as parts of one layer's result.
std::vector<Tensor> merge_projections(const std::vector<Tensor>& inputs);

// The ops that take the place of others follow their inputs' types, and have no sites: blame runs the written ones.
class [[nodiscard]] Replacement {
 public:
  explicit Replacement(Op op) : label_(thread_context().work, thread_context().work) {
    name_work(name_of(op));
    thread_context().work.settled = true;
  }

 private:
  Scoped<WorkLabel> label_;
  PrecisionScope as_they_are_{PrecisionPolicy()};
};

}  // namespace mezzo
