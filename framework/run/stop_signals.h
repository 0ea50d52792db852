#pragma once

#include <array>
#include <csignal>

namespace mezzo {

// While it lives, SIGINT and SIGTERM only leave a note. A second one does no more than the first, because shells and
// schedulers often send two.
class [[nodiscard]] StopSignals {
 public:
  StopSignals();
  ~StopSignals();
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;

  // The latest one's number, or 0.
  static int received();

 private:
  std::array<void (*)(int), 2> previous_;
};

}  // namespace mezzo
