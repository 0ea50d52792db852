#include "mezzo/framework/runtime/replay_check.h"

#include "mezzo/framework/runtime/allocation.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/step_notes.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {
namespace {

[[noreturn]] void refuse(ReplayCheck::Kind kind) {
  constexpr std::string_view kFindings[] = {
      "its ops or their shapes differ from those of its second call; make a CapturedStep for each form of the step",
      "a number from the host has changed since its second call; keep the number in a tensor, and fill() that",
      "it uses another tensor than at its second call; keep one tensor, and change it with copy_from()"};
  const WorkLabel& work = thread_context().work;
  fail("a GPU would replay this captured step wrongly: near {}, {}", layer_and_op(work.layer, work.op),
       kFindings[static_cast<int>(kind)]);
}

}  // namespace

ReplayCheck* replay_check() {
  const StepNotes* step = thread_context().step;
  return step != nullptr ? step->check : nullptr;
}

void ReplayCheck::begin() {
  if (!has_recorded_) recorded_.clear();
  position_ = 0;
  first_serial_ = Allocation::next_serial();
  touched_.clear();
}

void ReplayCheck::end() {
  if (std::exchange(has_recorded_, true) && position_ != recorded_.size()) refuse(Kind::kOp);
}

void ReplayCheck::note(Kind kind, uint64_t hash) {
  if (!has_recorded_) {
    recorded_.emplace_back(kind, hash);
    return;
  }
  if (position_ == recorded_.size() || recorded_[position_].first != kind) refuse(Kind::kOp);
  if (recorded_[position_++].second != hash) refuse(kind);
}

void ReplayCheck::touch(uint64_t serial, const void* address) {
  if (serial < first_serial_ && touched_.insert(address).second)
    note(Kind::kTensor, random_bits(serial, reinterpret_cast<uintptr_t>(address)));
}

}  // namespace mezzo
