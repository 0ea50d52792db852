#include "mezzo/framework/runtime/device/device.h"

#include <algorithm>
#include <charconv>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

std::string obstacle([[maybe_unused]] int index) {
  if constexpr (kWithCuda) return gpu_obstacle(Cuda{}, index);
  return "this build of Mezzo has no CUDA support (build it with CUDA=1)";
}

}  // namespace

std::string why_no_gpu() { return obstacle(0); }

Device Device::cuda(int index) {
  const std::string reason = obstacle(index);
  require(reason.empty(), "cuda:{} cannot be used: {}", index, reason);
  Device device;
  device.index_ = index;
  return device;
}

Device Device::planned(std::string_view card) {
  const Gpu gpu = find_gpu(card);
  require(kWithCuda, "a plan needs a build with CUDA, though no GPU; build with CUDA=1");
  const std::string reason = why_not_supported(gpu.capability, std::array{gpu.capability});
  require(reason.empty(), "there is no plan for the {}: {}", gpu.name, reason);
  const auto is_it = [&](const KnownGpu& known) { return known.gpu.name == gpu.name; };
  Device device;
  device.index_ = kFirstPlanned + static_cast<int>(std::ranges::find_if(known_gpus(), is_it) - known_gpus().begin());
  return device;
}

Device Device::best() { return why_no_gpu().empty() ? cuda() : cpu(); }

Device Device::parse(std::string_view text) {
  if (text == "auto") return best();
  if (text == "cpu") return cpu();
  if (text == "cuda") return cuda();
  if (constexpr std::string_view kPrefix = "cuda:"; text.starts_with(kPrefix)) {
    int index = 0;
    const auto [end, error] = std::from_chars(text.begin() + kPrefix.size(), text.end(), index);
    if (error == std::errc() && end == text.end() && index >= 0) return cuda(index);
  }
  fail("'{}' is not a device; use auto, cpu, cuda or cuda:N", text);
}

std::string Device::name() const {
  if (is_planned()) return fmt::format("a planned {}", known_gpus()[index_ - kFirstPlanned].key);
  return is_cuda() ? fmt::format("cuda:{}", index_) : "cpu";
}

std::string Device::description() const {
  std::string text;
  if (if_cuda(*this, [&](auto cuda) { text = active_gpu(cuda).name; })) return text;
  return fmt::format("{} thread{}", thread_count(), thread_count() == 1 ? "" : "s");
}

void wait_for_queue(Device device) {
  if_cuda(device, [](auto cuda) { wait_until_idle(cuda); });
}

void synchronize(Device device) {
  forbid_in_capture("synchronize");
  finish_pending_work();
  wait_for_queue(device);
}

}  // namespace mezzo
