#include "mezzo/framework/runtime/capture/capture.h"

#include "mezzo/framework/runtime/capture/revision.h"
#include "mezzo/framework/runtime/capture/step_notes.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/scoped.h"

namespace mezzo {
namespace {

struct ThreadRevision {
  std::shared_ptr<Revision> revision = std::make_shared<Revision>();
};

}  // namespace

Revision& thread_revision() { return *thread_context().kept<ThreadRevision>().revision; }

void feed_step(std::function<void()> feed) {
  Context& context = thread_context();
  if (context.step != nullptr && context.step->feeds != nullptr) return context.step->feeds->push_back(std::move(feed));
  const Scoped<bool> on_host(context.capturing, false);
  const Scoped<StepNotes*> outside(context.step, nullptr);
  const Scoped<GraphReader*> unread(context.graph_reader, nullptr);
  feed();
}

void outdate_captured_steps() { thread_revision().raise(); }

bool capturing() { return thread_context().capturing; }

void forbid_in_capture(std::string_view action) {
  require(!capturing(), "{} is not possible inside a captured step, because a replay would not repeat it", action);
}

}  // namespace mezzo
