#include "mezzo/framework/profile/profile.h"

#include <chrono>
#include <map>
#include <numeric>

#include "mezzo/framework/graph/captured_step.h"
#include "mezzo/framework/profile/timeline.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {
namespace {

double now() {
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Makes the rows from one run of the step. On the CPU it also times them.
class Counter final : public WorkWatcher {
 public:
  Counter(Profile& profile, KernelTracer* tracer) : profile_(profile), tracer_(tracer) {}

  void begin() override {
    close_span();
    const WorkLabel& label = thread_context().work;
    const auto [entry, is_new] = rows_.try_emplace({label.layer, label.op, label.backward}, profile_.rows.size());
    if (is_new) profile_.rows.push_back({label.layer, label.op, label.backward});
    open_.push_back({entry->second});
    if (tracer_ != nullptr) tracer_->open_tag(static_cast<int64_t>(entry->second));
  }

  void end() override {
    close_span();
    if (tracer_ != nullptr) tracer_->close_tag();
    for (const auto& [memory, bytes] : open_.back().touched)
      profile_.rows[open_.back().row].bytes += static_cast<double>(bytes);
    open_.pop_back();
  }

  void touch(const void* memory, int64_t bytes) override {
    if (!open_.empty()) open_.back().touched[memory] = bytes;
  }

  void note(WorkNote note) override {
    if (open_.empty()) return;
    ProfileRow& row = profile_.rows[open_.back().row];
    if (double& largest = largest_[open_.back().row]; note.flops > largest) {
      largest = note.flops;
      row.math = note.math;
      row.tensor_cores = note.tensor_cores;
    }
    row.is_gemm = true;
    row.flops += note.flops;
    if (row.why.find(note.why) == std::string::npos) row.why += (row.why.empty() ? "" : ". ") + note.why;
    if (row.misaligned.empty()) row.misaligned = std::move(note.misaligned);
  }

 private:
  struct Launch {
    size_t row;
    std::map<const void*, int64_t> touched;
  };

  void close_span() {
    const double start = std::exchange(mark_, now());
    if (tracer_ != nullptr || open_.empty()) return;
    profile_.timeline.push_back({open_.back().row, profile_.rows[open_.back().row].op, start - origin_, mark_ - start});
  }

  Profile& profile_;
  KernelTracer* tracer_;
  std::map<std::tuple<std::string, std::string, bool>, size_t> rows_;
  std::map<size_t, double> largest_;
  std::vector<Launch> open_;
  double origin_ = now();
  double mark_ = origin_;
};

void count(Profile& profile, KernelTracer* tracer, const std::function<void()>& step) {
  Counter counter(profile, tracer);
  const Scoped<WorkWatcher*> watching(thread_context().watcher, &counter);
  step();
  finish_pending_work();
  synchronize(profile.device);
}

double median_time(Device device, CapturedStep& step) {
  const int runs = device.is_cuda() ? 2 : 1;
  std::array<double, 3> times{};
  for (double& time : times) {
    synchronize(device);
    const double start = now();
    for (int run = 0; run < runs; ++run) step();
    synchronize(device);
    time = (now() - start) / runs;
  }
  std::ranges::sort(times);
  return times[1];
}

template <class Backend>
void trace_replay(Backend cuda, Profile& profile, KernelTracer& tracer, const std::function<void()>& step) {
  count(profile, &tracer, [&] {
    {
      name_work("optimizer");
      const WorkScope as_a_graph_starts(profile.device);
      lower_overflow_flags(cuda, overflow_cells(profile.device));
    }
    step();
  });
  const std::vector<TracedKernel> eager = tracer.take();
  CapturedStep captured(profile.device, step);
  std::vector<TracedKernel> replay;
  for (int run = 0; run < 4; ++run) {
    captured();
    synchronize(profile.device);
    replay = tracer.take();
  }
  require<MachineError>(!replay.empty(), "profile: no kernel ran on {}", profile.device.name());
  profile.timeline = match_replay(eager, replay, profile.rows.size());
  profile.rows.push_back({"", "other"});
}

void add_up_times(Profile& profile) {
  const std::vector<double> shares = shares_of_time(profile.timeline);
  profile.kernel_time = std::accumulate(shares.begin(), shares.end(), 0.0);
  std::vector<double> longest(profile.rows.size(), -1);
  for (size_t i = 0; i < shares.size(); ++i) {
    const KernelSpan& span = profile.timeline[i];
    ProfileRow& row = profile.rows[span.row];
    row.time += shares[i];
    ++row.kernels;
    if (span.time > longest[span.row]) row.kernel = span.kernel;
    longest[span.row] = std::max(longest[span.row], span.time);
  }

  // A row with no kernel was absorbed by another op.
  std::vector<size_t> moved_to;
  std::vector<ProfileRow> kept;
  for (ProfileRow& row : profile.rows) {
    moved_to.push_back(kept.size());
    if (!row.is_gemm) row.flops = row.bytes / 4;
    if (row.kernels > 0) kept.push_back(std::move(row));
  }
  profile.rows = std::move(kept);
  for (KernelSpan& span : profile.timeline) span.row = moved_to[span.row];
}

void set_floors(Profile& profile, const Gpu* gpu) {
  double best_tflops = 0;
  for (const ProfileRow& row : profile.rows) {
    if (row.time < 0.002 * profile.kernel_time) continue;  // too short to time well
    best_tflops = std::max(best_tflops, row.flops / row.time / 1e6);
    profile.bandwidth_gb_s = std::max(profile.bandwidth_gb_s, row.bytes / row.time / 1e3);
  }
  if (gpu != nullptr) profile.bandwidth_gb_s = gpu->bandwidth_gb_s();
  std::map<std::string, double> roofs;
  for (ProfileRow& row : profile.rows) {
    Roof roof{"best reached", best_tflops};
    if (gpu != nullptr && !gpu->architecture().empty()) {
      roof = row.tensor_cores ? Roof{fmt::format("{} Tensor Cores", name_of(row.math)),
                                     gpu->peak_tflops(row.math, Unit::kTensorCoresFp32Sums)}
                              : Roof{"fp32 CUDA cores", gpu->peak_tflops(Math::kFp32, Unit::kCudaCores)};
    }
    if (roof.tflops <= 0 || profile.bandwidth_gb_s <= 0) continue;
    roofs[roof.unit] = roof.tflops;
    row.memory_floor = row.bytes / profile.bandwidth_gb_s / 1e3;
    row.arithmetic_floor = row.flops / roof.tflops / 1e6;
  }
  for (const auto& [unit, tflops] : roofs) profile.roofs.push_back({unit, tflops});
}

}  // namespace

std::string ProfileRow::name() const { return layer_and_op(layer, op) + (backward ? " backward" : ""); }

Profile profile_step(Device device, const std::function<void()>& step) {
  Profile profile{device, device.is_cuda() ? device.description() : "CPU, " + device.description()};
  {
    CapturedStep captured(device, step);
    for (int run = 0; run < (device.is_cuda() ? 3 : 1); ++run) captured();
    profile.step_time = median_time(device, captured);
  }
  const bool on_gpu = if_cuda(device, [&](auto cuda) { trace_replay(cuda, profile, *trace_kernels(cuda), step); });
  if (!on_gpu) count(profile, nullptr, step);
  const Gpu gpu = on_gpu ? describe_gpu(device) : Gpu();
  add_up_times(profile);
  set_floors(profile, on_gpu ? &gpu : nullptr);
  profile.advice = advise(profile, on_gpu ? &gpu : nullptr);
  return profile;
}

}  // namespace mezzo
