#include "mezzo/tools/cli/bench/table.h"

#include <fmt/format.h>

#include <cmath>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

Bench::Bench(const CliRequest& request, Console& console)
    : device(Device::parse(request.run.device())), console_(console) {
  if (device.is_cuda()) gpu = describe_gpu(device);
  console.notice("On " + describe_device(device, request.run.device()));
}

double Bench::microseconds(const std::function<void()>& work) const {
  const auto time = [&](const std::function<void()>& run) {
    synchronize(device);
    const double start = seconds_since_start();
    run();
    synchronize(device);
    return (seconds_since_start() - start) * 1e6;
  };
  work();  // chooses kernels
  const auto runs = static_cast<int>(std::clamp(5000 / time(work), 1.0, 500.0));
  CapturedStep trial(device, [&] {
    for (int run = 0; run < runs; ++run) work();
  });
  for (int warm_up = 0; device.is_cuda() && warm_up < 3; ++warm_up) trial();
  // A large kernel runs the GPU into its power limit, and is timed once the clock has settled there.
  for (const double start = seconds_since_start();
       device.is_cuda() && runs < 50 && seconds_since_start() < start + 0.3;)
    time(std::ref(trial));
  std::array<double, 7> times{};
  for (double& one : times) one = time(std::ref(trial)) / runs;
  std::ranges::sort(times);
  return times[times.size() / 2];
}

// The values repeat with a long, odd period, which saves drawing billions on the host.
Tensor Bench::random(const Shape& shape, DType dtype) {
  constexpr int64_t kPeriod = 1'000'003;
  constexpr int64_t kShift = 1024;
  if (!pool_.defined()) pool_ = random_normal({2 * kPeriod}).to(device);
  const int64_t count = Tensor::empty(shape, DType::kUInt8, device).numel();
  const auto start = static_cast<int64_t>(random_state().tensors_drawn++ % (kPeriod / kShift)) * kShift;
  const Tensor period = pool_.view({std::min(count, kPeriod)}, start).to(dtype);
  return expand(period, {ceil_div(count, kPeriod), period.numel()}).view(shape);
}

double Bench::copy_gb_s() {
  const Tensor from = random({device.is_cuda() ? 1 << 28 : 1 << 24}, DType::kFloat32);
  const Tensor to = empty_like(from);
  return 2e-3 * static_cast<double>(from.bytes()) /
         std::min(microseconds([&] { to.copy_from(from); }), microseconds([&] { from * 1; }));
}

void Bench::row(std::string_view kind, const Record& cells) {
  std::string titles;
  std::string line;
  for (const auto& [title, value] : cells) {
    const auto* text = std::get_if<std::string>(&value);
    const size_t width = std::max<size_t>(title.size(), text != nullptr ? 18 : 9) + 2;
    const auto* number = std::get_if<double>(&value);
    titles += fmt::format("{:>{}}", title, width);
    line += fmt::format("{:>{}}",
                        text != nullptr          ? *text
                        : number == nullptr      ? std::to_string(std::get<int64_t>(value))
                        : std::isfinite(*number) ? fmt::format("{:.4g}", *number)
                                                 : "-",
                        width);
  }
  if (std::exchange(kind_, kind) != kind) console_.heading(fmt::format("\n{}\n{}", kind, titles));
  Record record = {{"event", kind_}};
  record.insert(record.end(), cells.begin(), cells.end());
  console_.result(record, line);
}

}  // namespace mezzo
