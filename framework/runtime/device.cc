#include "mezzo/framework/runtime/device.h"

#include <charconv>

#include "mezzo/framework/runtime/backend.h"
#include "mezzo/framework/runtime/captured_step.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/thread_pool.h"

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

std::string Device::name() const { return is_cuda() ? fmt::format("cuda:{}", index_) : "cpu"; }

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
