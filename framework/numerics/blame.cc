#include "mezzo/framework/numerics/blame.h"

#include <algorithm>

#include "mezzo/framework/numerics/witness.h"

namespace mezzo {
namespace {

std::optional<Blame> find_bad_state(const std::vector<NamedTensor>& tensors, bool may_mask) {
  for (const auto& [name, tensor] : tensors) {
    const Census census = take_census(tensor);
    // A buffer may be a mask of -inf.
    if (census.nans > 0 || (census.infinities > 0 && (!may_mask || std::ranges::max(tensor.values()) > kLargestFp16)))
      return blame_state(Cause::kBadWeights, name, census);
  }
  return std::nullopt;
}

}  // namespace

std::optional<Blame> find_blame(Module& model, const BatchLoss& loss, float loss_scale) {
  std::optional<Blame> blame = find_bad_state(model.parameters(), false);
  if (!blame) blame = find_bad_state(model.buffers(), true);
  std::optional<Witness> witness;
  if (!blame) blame = witness.emplace(model, loss, loss_scale, false).blame;
  if (!blame) return std::nullopt;
  blame->loss_scale = loss_scale;
  if (blame->cause != Cause::kOverflow || blame->magnitude > 0) return blame;

  // FP32 shows how large the value really was. It has no place for a cast that only the lower precision needs.
  const Witness reference(model, loss, loss_scale, true);
  if (const auto found = reference.seen.find(witness->place); found != reference.seen.end()) {
    if (found->second.overflows) {
      blame->cause = Cause::kArithmetic;
    } else {
      blame->magnitude = found->second.largest;
    }
  }
  return blame;
}

}  // namespace mezzo
