#include "mezzo/framework/runtime/capture/revision.h"

#include <algorithm>

#include "mezzo/framework/runtime/capture/step_notes.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

void Revision::change(const void* owner, uint64_t before, uint64_t after) {
  watch();  // a step that changes a setting and puts it back depends on the value from before
  const uint64_t key = random_bits(0, reinterpret_cast<uintptr_t>(owner));
  value_ += random_bits(key, after) - random_bits(key, before);
}

void Revision::raise() {
  watch();
  ++value_;
}

void Revision::watch() const {
  StepNotes* step = thread_context().step;
  if (step == nullptr) return;
  if (std::ranges::none_of(step->watched, [&](const auto& entry) { return entry.first.get() == this; }))
    step->watched.emplace_back(shared_from_this(), value());
}

}  // namespace mezzo
