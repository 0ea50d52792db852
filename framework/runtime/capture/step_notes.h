#pragma once

#include <functional>
#include <vector>

#include <string>
#include "mezzo/framework/runtime/capture/revision.h"

namespace mezzo {

// What a CapturedStep learns while its function runs.
struct StepNotes {
  // Each with its value at the time.
  std::vector<std::pair<std::shared_ptr<const Revision>, uint64_t>> watched;
  uint64_t first_stamp = 0;  // of the call that is running
  // While a graph is being recorded: what must run before each launch.
  std::vector<std::function<void()>>* feeds = nullptr;
  // Set by a step that several ranks take together: Group::gather().
  std::function<std::vector<std::string>(const std::string&)> gather;
};

}  // namespace mezzo
