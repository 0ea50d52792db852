#include "mezzo/framework/runtime/context.h"

#include <atomic>
#include <new>
#include <utility>

namespace mezzo {

size_t Context::new_kind() {
  static std::atomic<size_t> count = 0;
  return count++;
}

void Context::keep(size_t index, std::shared_ptr<void> object) {
  if (index >= kept_.size()) kept_.resize(index + 1);
  kept_[index] = object.get();
  owned_.emplace_back(index, std::move(object));
}

void Context::empty() {
  while (!owned_.empty()) {
    const auto [index, last] = std::move(owned_.back());
    owned_.pop_back();
    kept_[index] = nullptr;
  }
  const Context discarded = std::exchange(*this, {});
}

// Emptied at the thread's end but never destroyed, because tensors with static lifetime still consult it.
Context& thread_context() {
  struct Holder {
    ~Holder() { context->empty(); }
    Context* context;
  };
  alignas(Context) thread_local std::byte memory[sizeof(Context)];
  thread_local Context* const context = new (memory) Context;
  thread_local const Holder holder{context};
  return *context;
}

}  // namespace mezzo
