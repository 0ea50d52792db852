#include "mezzo/framework/graph/captured_step.h"

#include <algorithm>

#include <optional>
#include "mezzo/framework/graph/step_signature.h"
#include "mezzo/framework/runtime/capture/step_notes.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/memory/memory_pool.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
struct CapturedStep::Recording {
  bool is_current() const {
    return options == execution() &&
           std::ranges::all_of(notes.watched, [](const auto& entry) { return entry.first->value() == entry.second; });
  }

  ExecutionOptions options = execution();
  StepNotes notes;
  std::optional<StepSignature> signature;  // on the CPU, of the second call
  std::function<void()> replay;
};

CapturedStep::CapturedStep(Device device, std::function<void()> step) : device_(device), step_(std::move(step)) {}

uint64_t CapturedStep::form_of_all(uint64_t own) const {
  return gather_ ? std::hash<std::string>()(fmt::to_string(fmt::join(gather_(std::to_string(own)), " "))) : own;
}

// NCCL wants all ranks to record a collective or none, and all to launch the graphs that they recorded together.
void CapturedStep::operator()(uint64_t own_form) {
  constexpr size_t kMaxForms = 16;
  forbid_in_capture("running another captured step");
  finish_pending_work();
  const uint64_t form = form_of_all(own_form);
  if (recordings_.size() == kMaxForms && !recordings_.contains(form)) return step_();
  const auto found = recordings_.find(form);
  const bool is_current = found != recordings_.end() && found->second && found->second->is_current();
  if (gather_ ? std::ranges::count(gather_(is_current ? "" : "stale"), "stale") > 0 : !is_current)
    return start_over(form, own_form);
  Recording& recording = *found->second;
  recording.notes.first_stamp = thread_context().stamp;
  if (!device_.is_cuda()) return check_replay(recording);
  if (!recording.replay) record(recording);
  recording.replay();
}

void CapturedStep::release() {
  synchronize(device_);
  for (auto& [form, recording] : recordings_) recording = nullptr;
}

void CapturedStep::start_over(uint64_t form, uint64_t own_form) {
  if (const auto old = recordings_.extract(form); old && old.mapped() && old.mapped()->replay) synchronize(device_);
  auto fresh = std::make_shared<Recording>();
  fresh->notes.first_stamp = thread_context().stamp;
  const Scoped noting(thread_context().step, &fresh->notes);
  thread_revision().watch();
  step_();
  if (!gather_ && fresh->notes.gather) {
    gather_ = fresh->notes.gather;
    form = form_of_all(own_form);
  }
  recordings_[form] = std::move(fresh);
}

void CapturedStep::check_replay(Recording& recording) {
  Context& context = thread_context();
  const Scoped noting(context.step, &recording.notes);
  StepSignature signature;
  const Scoped<GraphReader*> reading(context.graph_reader, &signature);
  const Scoped<bool> capture(context.capturing, true);
  step_();
  finish_pending_work();
  if (recording.signature) return signature.require_same_as(*recording.signature);
  recording.signature = std::move(signature);
}

void CapturedStep::record(Recording& recording) {
  overflow_cells(device_);  // they must not come from the graph's pool
  synchronize(device_);
  current_pool(device_)->release_unused();

  // The graph's temporaries come from a pool that nothing else draws on, and all else that it touches is kept alive.
  const std::shared_ptr<MemoryPool> pool = make_pool(device_);
  UseLog log{.except = pool.get()};
  std::function<void()> launch;
  std::vector<std::function<void()>> feeds;
  if_cuda(device_, [&](auto cuda) {
    Context& context = thread_context();
    const Scoped own_pool(current_pool(device_), pool);
    const Scoped own_log(context.use_log, &log);
    const Scoped noting(context.step, &recording.notes);
    const Scoped own_feeds(recording.notes.feeds, &feeds);
    const Scoped<bool> capture(context.capturing, true);
    launch = record_graph(cuda, [&] {
      lower_overflow_flags(cuda, overflow_cells(device_));
      step_();
      finish_pending_work();
    });
    begin_phase();  // what runs between two replays is no part of them
  });
  recording.replay = [device = device_, feeds, launch, pool, kept = std::move(log.used)] {
    for (const auto& feed : feeds) feed();
    if_cuda(device, [&](auto) { launch(); });
  };
}

}  // namespace mezzo
