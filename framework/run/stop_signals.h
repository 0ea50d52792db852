#pragma once

#include <csignal>
#include <map>

namespace mezzo {

// While it lives, SIGINT, SIGTERM, SIGHUP and SIGPIPE only leave a note. A second one does no more than the first,
// because shells and schedulers often send two.
class [[nodiscard]] StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // The latest one's number, or 0.
  static int received();

 private:
  std::map<int, struct sigaction> previous_;
};

}  // namespace mezzo
