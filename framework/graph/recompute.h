#pragma once

#include "mezzo/framework/graph/node.h"

namespace mezzo {

// Recomputation: once tensors fill ExecutionOptions::recompute_above, backward keeps a second pending result of a cheap
// node in place of the first one's memory.

// For a node whose op's backward pass loads all that it takes. That pass then stores the second result too, if it is
// among the expected_reads(), at the cost of one more write.
void allow_recomputation(const Tensor& result, const std::shared_ptr<const GraphNode>& node);

// What an op should keep of x for its backward pass: the same elements, perhaps in another shape.
Tensor saved_for_backward(const Tensor& x);

// As that, for a reader that computes it in a pass of its own. Call it before x is computed. Undefined if x is better
// kept.
Tensor recomputed_by_reader(const Tensor& x);

// A pending tensor like x that nothing else reads.
Tensor second_result(const Tensor& x);

}  // namespace mezzo
