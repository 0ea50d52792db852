#include "mezzo/framework/runtime/pending_work.h"

#include <utility>
#include <vector>

#include "mezzo/framework/runtime/context.h"

namespace mezzo {

void note_pending_work(std::weak_ptr<PendingWork> work) {
  auto& pending = thread_context().pending;
  if (pending.size() == pending.capacity()) std::erase_if(pending, [](const auto& entry) { return entry.expired(); });
  pending.push_back(std::move(work));
}

void finish_pending_work() {
  auto& pending = thread_context().pending;
  // Newest first: finishing a tensor may drop the last hold on the older ones that it absorbed.
  while (!pending.empty()) {
    const std::shared_ptr<PendingWork> work = pending.back().lock();
    pending.pop_back();
    if (work) work->finish();
  }
}

}  // namespace mezzo
