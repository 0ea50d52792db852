#include "mezzo/framework/run/stop_signals.h"

#include <atomic>

namespace mezzo {
namespace {

std::atomic<int> latest = 0;

void note(int signal) { latest = signal; }

}  // namespace

StopSignals::StopSignals() {
  latest = 0;
  previous_ = {std::signal(SIGINT, note), std::signal(SIGTERM, note)};
}

StopSignals::~StopSignals() {
  std::signal(SIGINT, previous_[0]);
  std::signal(SIGTERM, previous_[1]);
}

int StopSignals::received() { return latest; }

}  // namespace mezzo
