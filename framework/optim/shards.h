#pragma once

#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Which rank updates which elements of a model's row, and keeps their moments (ZeRO's first stage). For a process alone
// that is all of them.
class Shards {
 public:
  struct Range {
    int64_t size() const { return end - begin; }
    // Of a tensor that starts at element `first` of the row.
    Tensor part_of(const Tensor& tensor, int64_t first = 0) const { return tensor.alias({size()}, begin - first); }

    int64_t begin = 0;
    int64_t end = 0;
  };

  explicit Shards(Group group) : group_(std::move(group)) {}

  bool are_several() const { return group_.size() > 1; }
  // Into even parts of whole blocks, but through none of `whole`.
  void cut(int64_t elements, const std::vector<Range>& whole);

  Range own() const { return range_of(group_.rank()); }
  // This rank's part of that range. It is empty if there is none.
  Range own_part(Range range) const;
  // Each rank's part of a tensor that is laid out like the row.
  std::vector<Tensor> parts_of(const Tensor& row) const;
  // On the host: the row that the ranks' own parts make up. Every rank must call it.
  Tensor joined(const Tensor& own_part) const;

 private:
  Range range_of(int rank) const { return {cuts_[rank], cuts_[rank + 1]}; }

  Group group_;
  std::vector<int64_t> cuts_;
};

}  // namespace mezzo
