#include "mezzo/framework/run/stop_signals.h"

#include <atomic>

namespace mezzo {
namespace {

std::atomic<int> latest = 0;

void note(int signal) { latest = signal; }

}  // namespace

StopSignals::StopSignals() {
  latest = 0;
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) {
    struct sigaction before{};
    sigaction(signal, nullptr, &before);
    // Under nohup, or in a program that has its own use for these two, they would not have ended the process.
    if ((signal == SIGHUP || signal == SIGPIPE) && before.sa_handler != SIG_DFL) continue;
    previous_[signal] = before;
    std::signal(signal, note);
  }
}

StopSignals::~StopSignals() {
  for (const auto& [signal, action] : previous_) sigaction(signal, &action, nullptr);
}

int StopSignals::received() { return latest; }

}  // namespace mezzo
