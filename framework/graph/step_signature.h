#pragma once

#include <set>
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// What a CUDA graph would freeze of one call of a step: its nodes, and which older tensors they use. On the CPU a
// replay is a plain call, so this is how a step that would replay wrongly fails with no GPU too.
class StepSignature final : public GraphReader {
 public:
  void on_node(const OpNode& node) override;
  void on_access(const Tensor& tensor) override;
  void on_fill(float value) override;

  // Throws InvalidInput at the first difference.
  void require_same_as(const StepSignature& recorded) const;

 private:
  enum class Kind : uint8_t { kOp, kHostValue, kTensor };
  struct Entry {
    Kind kind;
    uint64_t hash;
    std::string place;
  };
  void note(Kind kind, uint64_t hash);

  std::vector<Entry> entries_;
  uint64_t first_serial_ = Allocation::next_serial();
  std::set<uint64_t> older_tensors_;
};

}  // namespace mezzo
