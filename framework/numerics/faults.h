#pragma once

#include <limits>

#include "mezzo/framework/module/module.h"

namespace mezzo {

enum class Pass : uint8_t { kForward, kBackward };

// A bad value in a layer's output, or in that output's gradient.
struct Fault {
  std::string layer;
  float value = std::numeric_limits<float>::infinity();
  // Steps count from 1. A last step of 0 means the first alone.
  int64_t first_step = 1;
  int64_t last_step = 0;
  Pass pass = Pass::kForward;
  // The one element that it goes into, wrapping around; -1 for all.
  int64_t element = -1;
  // The one rank that train() plants it on; -1 for all.
  int rank = -1;

  // "inf:conv1:3", "nan:layer1.0.bn1:5-9", "-inf:fc:2:backward"; "inf:conv1:3@1" for rank 1.
  static Fault parse(std::string_view text);
};

// Plants faults in a model for as long as it lives. They are switched on the device, so they work in a
// CapturedStep. A model in evaluation mode is left alone.
class FaultInjector {
 public:
  // Throws InvalidInput if the model has no such layer.
  FaultInjector(Module& model, const std::vector<Fault>& faults);

  // Call this before each step. It starts at step 1.
  void set_step(int64_t step);
  // How many steps, from that one on, need no further call.
  int64_t steps_alike(int64_t step) const;

 private:
  class Site;
  std::vector<std::shared_ptr<Site>> sites_;
  std::vector<Module::HookHandle> hooks_;
};

// The op that a fault appears as.
inline constexpr std::string_view kInjectOp = "inject";

}  // namespace mezzo
