// Times a training step of one of these networks, and prints one JSON line. With `profile`, a line for each op follows.
// With `plan`, it needs no GPU: it prints an H100's plan as `mezzo profile --plan --json --compile` does.
// usage: user_networks NAME BATCH [fp16|bf16|fp8] [profile|plan]

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>

#include "mezzo/tools/benchmarks/networks/workloads.h"

using namespace mezzo;
using namespace mezzo::benchmark;

namespace {

double seconds() {
  static const auto start = std::chrono::steady_clock::now();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// Of seven trials in which no step was skipped.
double median_ms(CapturedStep& step, Optimizer& optimizer, int steps) {
  std::vector<double> times;
  for (int trial = 0; times.size() < 7; ++trial) {
    if (trial == 20) throw Diverged("steps keep being skipped, so the times would leave out their updates");
    const int64_t skipped = optimizer.status().skipped_steps;
    const double before = seconds();
    for (int i = 0; i < steps; ++i) step();
    if (optimizer.status().skipped_steps == skipped) times.push_back((seconds() - before) * 1e3 / steps);
  }
  std::ranges::sort(times);
  return times[3];
}

void print_profile(const Profile& profile) {
  for (const ProfileRow& row : profile.rows) {
    std::cout << R"({"event":"row","layer":")" << row.layer << R"(","pass":")"
              << (row.backward ? "backward" : "forward") << R"(","op":")" << row.op << R"(","us":)" << row.time
              << R"(,"bytes":)" << row.bytes << R"(,"kernel":)" << std::quoted(row.kernel) << "}\n";
  }
}

std::string listed(const std::vector<std::string>& words) {
  std::string list;
  for (const std::string& word : words) list += (list.empty() ? "\"" : ",\"") + word + '"';
  return list;
}

void print_plan(const StepPlan& plan) {
  for (const PlannedKernel& kernel : plan.kernels) {
    std::cout << R"({"event":"row","layer":")" << kernel.layer << R"(","pass":")"
              << (kernel.backward ? "backward" : "forward") << R"(","ops":[)" << listed(kernel.ops) << R"(],"kernel":")"
              << kernel.maker << R"(","bytes":)" << kernel.bytes << "}\n";
  }
  compile_kernels(plan);
  std::vector<std::string> patterns;
  patterns.reserve(plan.patterns.size());
  for (const auto& [name, count] : plan.patterns) patterns.push_back(std::to_string(count) + " x " + name);
  std::cout << R"({"kernels":)" << plan.kernels.size() << R"(,"bytes":)" << plan.bytes() << R"(,"peak_gib":)"
            << static_cast<double>(plan.peak_bytes) * 0x1p-30 << R"(,"patterns":[)" << listed(patterns) << "]}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  seconds();
  if (argc < 3 || argc > 5) throw InvalidInput("usage: user_networks NAME BATCH [fp16|bf16|fp8] [profile|plan]");
  const Precision precision = parse_precision(argc > 3 ? argv[3] : "fp16");
  const bool plans = argc > 4 && std::string_view(argv[4]) == "plan";
  const Device device = plans ? Device::planned("h100") : Device::best();
  const auto [model, inputs, targets] = workload_of(argv[1], {std::stol(argv[2]), device, storage_type(precision)});
  model->to(device, precision);
  AdamW optimizer(
      *model,
      {.lr = 1e-5F,
       .loss_scale = precision == Precision::kBf16 ? std::nullopt : std::optional(LossScaleOptions{.initial = 1024})});
  const auto work = [&] {
    const Tensor loss = targets.dtype() == DType::kInt32 ? cross_entropy((*model)(inputs), targets)
                                                         : mse_loss((*model)(inputs), targets);
    optimizer.backward(loss);
    optimizer.step();
  };
  if (plans) return print_plan(plan_step(device, work)), 0;
  {
    CapturedStep step(device, work);
    step();
    synchronize(device);
    const double first = seconds();
    reset_peak_memory(device);
    step();
    const double ms = median_ms(step, optimizer, device.is_cuda() ? 10 : 1);
    std::cout << R"({"ms":)" << ms << R"(,"peak_gib":)" << static_cast<double>(memory_use(device).peak) * 0x1p-30
              << R"(,"first_step_s":)" << first << R"(,"parameters":)" << model->parameter_count() << R"(,"loss":)"
              << optimizer.status().loss << "}\n"
              << std::flush;
  }
  if (argc > 4) print_profile(profile_step(device, work));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
