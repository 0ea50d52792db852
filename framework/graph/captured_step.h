#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string_view>

#include <string>
#include <vector>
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
//
// Ranks that share the step start over together, and their forms together count as one.
class CapturedStep {
 public:
  CapturedStep(Device device, std::function<void()> step);

  // A step that has several forms, such as one for each shape of its batch, numbers them. Each gets a graph and memory
  // of its own; beyond the first 16, a form runs as it is.
  void operator()(uint64_t form = 0);
  // Frees the graphs' memory, so that each form starts over. Unlike making a new step, one rank may do this alone.
  void release();

 private:
  struct Recording;

  uint64_t form_of_all(uint64_t own) const;
  void start_over(uint64_t form, uint64_t own_form);
  void check_replay(Recording& recording);
  void record(Recording& recording);

  Device device_;
  std::function<void()> step_;
  std::function<std::vector<std::string>(const std::string&)> gather_;  // empty for a process alone
  std::map<uint64_t, std::shared_ptr<Recording>> recordings_;           // null once released
};

}  // namespace mezzo
