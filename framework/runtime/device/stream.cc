#include "mezzo/framework/runtime/device/stream.h"

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/error.h"
#include "mezzo/framework/runtime/pending_work.h"

namespace mezzo {

StreamScope::StreamScope(Device device, CUstream_st* stream) : device_(device) {
  forbid_in_capture("changing the stream");
  if_cuda(device, [&](auto cuda) { previous_ = switch_stream(cuda, stream); });
}

StreamScope::~StreamScope() noexcept(false) {
  std::exception_ptr failure;
  const auto attempt = [&](const std::function<void()>& step) {
    try {
      step();
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  attempt(finish_pending_work);  // the caller may wait for its own stream alone
  attempt([&] { if_cuda(device_, [&](auto cuda) { switch_stream(cuda, previous_); }); });
  if (failure && std::uncaught_exceptions() == 0) std::rethrow_exception(failure);
}

void run_kernels(Device device, const std::function<void(CUstream_st*)>& launch) {
  const WorkScope scope(device, false);
  if (!if_cuda(device, [&](auto cuda) { launch(current_stream(cuda)); })) launch(nullptr);
}

}  // namespace mezzo
