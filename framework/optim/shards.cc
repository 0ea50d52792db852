#include "mezzo/framework/optim/shards.h"

#include <algorithm>

#include "mezzo/framework/distributed/world.h"
#include "mezzo/framework/module/model_state.h"

namespace mezzo {

void Shards::cut(int64_t elements, const std::vector<Range>& whole) {
  cuts_.clear();
  for (int rank = 0; rank <= group_.size(); ++rank) {
    int64_t at = elements / ModelState::kBlock * rank / group_.size() * ModelState::kBlock;
    for (const auto& [begin, end] : whole) {
      if (at > begin && at < end) at = at - begin < end - at ? begin : end;
    }
    cuts_.push_back(at);
  }
}

Shards::Range Shards::own_part(Range range) const {
  const Range all = own();
  return {std::clamp(range.begin, all.begin, all.end), std::clamp(range.end, all.begin, all.end)};
}

std::vector<Tensor> Shards::parts_of(const Tensor& row) const {
  std::vector<Tensor> parts(group_.size());
  for (int rank = 0; rank < group_.size(); ++rank) parts[rank] = range_of(rank).part_of(row);
  return parts;
}

Tensor Shards::joined(const Tensor& own_part) const {
  Tensor row = Tensor::empty({cuts_.back()});
  const std::vector<Tensor> parts = parts_of(row);
  if (own().size() > 0) own_part.read_bytes(own_address(parts[group_.rank()]));
  const WorkScope scope(Device::cpu());
  for (int rank = 0; rank < group_.size(); ++rank) group_.world()->start_broadcast(parts[rank], rank);
  group_.world()->finish();
  return row;
}

}  // namespace mezzo
