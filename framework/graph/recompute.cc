#include "mezzo/framework/graph/recompute.h"

#include "mezzo/framework/runtime/execution.h"

namespace mezzo {
namespace {

bool is_worth_recomputing(const Tensor& x, int64_t least_elements, int64_t bytes_to_come) {
  return execution().fuse && x.numel() >= least_elements &&
         memory_use(x.device()).current + bytes_to_come >= execution().recompute_above;
}

}  // namespace

void allow_recomputation(const Tensor& result, const std::shared_ptr<const GraphNode>& node) {
  // One more write costs a fraction of a pass, so it pays for smaller tensors. A pending one has its input to come too.
  if (is_worth_recomputing(result, execution().recompute_from / 4, node_of(result) ? 2 * result.bytes() : 0))
    result.impl().storage->recomputed = node->result();
}

Tensor saved_for_backward(const Tensor& x) {
  const Tensor& recomputed = x.impl().storage->recomputed;
  return recomputed.defined() && recomputed.numel() == x.numel() && !is_shared(x) ? recomputed : x;
}

Tensor recomputed_by_reader(const Tensor& x) {
  const bool is_cheap = node_of(x) && node_of(x)->traits.is_cheap;
  if (!is_cheap || !is_worth_recomputing(x, execution().recompute_from, 0)) return {};
  // Also for an op that a pattern may yet put in this reader's place.
  return x.impl().storage->recomputed = second_result(x);
}

Tensor second_result(const Tensor& x) { return node_of(x)->result().alias(x.shape()); }

}  // namespace mezzo
