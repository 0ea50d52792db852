#pragma once

#include <memory>

namespace mezzo {

// Work that is put off in the hope that a later op absorbs it.
class PendingWork {
 public:
  virtual ~PendingWork() = default;
  virtual void finish() = 0;
};

void note_pending_work(std::weak_ptr<PendingWork> work);

// Does all that this thread has put off and somebody still holds. Call it before changing what that work may read.
void finish_pending_work();

}  // namespace mezzo
