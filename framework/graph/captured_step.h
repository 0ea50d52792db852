#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/device/device.h"

namespace mezzo {

// Runs a step function as one CUDA graph. Every call is one real step: the first runs the function as it is, the
// second records and launches it, and the rest only launch. A change to a model that the step uses, such as
// set_precision(), freeze(), eval() or a hook, makes it start over.
//
// A replay repeats the recorded work on the recorded memory. So the function must take its inputs from a Loader, or
// from tensors that are changed in place, and host values that it reads stay as they were at the second call.
// Moving data between host and tensor inside it throws at the second call. On the CPU every call runs the function, and
// throws InvalidInput if a replay would have done other work.
class CapturedStep {
 public:
  CapturedStep(Device device, std::function<void()> step);

  void operator()();

 private:
  struct Recording;

  void start_over();
  void check_replay();
  void record();

  Device device_;
  std::function<void()> step_;
  std::shared_ptr<Recording> recording_;  // null until the function has run
};

}  // namespace mezzo
