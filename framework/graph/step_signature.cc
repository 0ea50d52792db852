#include "mezzo/framework/graph/step_signature.h"

#include <algorithm>
#include "mezzo/framework/runtime/util/hash.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {

void StepSignature::note(Kind kind, uint64_t hash) {
  const WorkLabel& work = thread_context().work;
  entries_.push_back({kind, hash, layer_and_op(work.layer, work.op)});
}

void StepSignature::on_node(const OpNode& node) {
  uint64_t hash = fold_hash(0, node.op);
  for (const auto* tensors : {&node.inputs, &node.outputs}) {
    for (const Tensor& x : *tensors) {
      if (x.defined()) hash = fold_hash(fold_hash(fold_hash(hash, x.shape()), x.dtype()), x.impl().node != nullptr);
    }
  }
  note(Kind::kOp, hash);
  for (const auto& [name, attribute] : node.attributes)
    hash = std::visit([&](const auto& value) { return fold_hash(hash, value); }, attribute);
  note(Kind::kHostValue, hash);
  for (const Tensor& input : node.inputs) {
    if (input.defined()) on_access(input);
  }
}

void StepSignature::on_access(const Tensor& tensor) {
  const std::shared_ptr<Allocation>& memory = tensor.impl().storage->allocation;
  if (!memory || memory->serial() >= first_serial_) return;
  // Memory that is the host's own has no serial.
  const uint64_t place = random_bits(memory->serial(), reinterpret_cast<uintptr_t>(memory->use()) +
                                                           tensor.impl().storage->offset + tensor.impl().byte_offset);
  if (older_tensors_.insert(place).second) note(Kind::kTensor, place);
}

void StepSignature::on_fill(float value) { note(Kind::kHostValue, fold_hash(0, value)); }

void StepSignature::require_same_as(const StepSignature& recorded) const {
  constexpr std::string_view kFindings[] = {
      "its ops or their shapes differ from those of its second call; make a CapturedStep for each form of the step",
      "a number from the host has changed since its second call; keep the number in a tensor, and fill() that",
      "it uses another tensor than at its second call; keep one tensor, and change it with copy_from()"};
  const auto [own, theirs] = std::ranges::mismatch(
      entries_, recorded.entries_, [](const Entry& a, const Entry& b) { return a.kind == b.kind && a.hash == b.hash; });
  const bool has_ended = own == entries_.end();
  if (has_ended && theirs == recorded.entries_.end()) return;
  const bool is_alike = !has_ended && theirs != recorded.entries_.end() && own->kind == theirs->kind;
  fail("a GPU would replay this captured step wrongly: near {}, {}", (has_ended ? theirs : own)->place,
       kFindings[static_cast<int>(is_alike ? own->kind : Kind::kOp)]);
}

}  // namespace mezzo
