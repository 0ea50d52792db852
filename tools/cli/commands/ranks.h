#pragma once

#include "mezzo/tools/cli/output/console.h"

namespace mezzo {

// This process's part in a launched job. It lasts until the outcome has been printed, because the launcher kills the
// other ranks as soon as one exits with an error.
class Ranks {
 public:
  // Silences the console on all ranks but the first.
  const Group& join(const GroupOptions& options, Console& console);

  // Says why the command failed: rank 0 for what all ranks know, else whichever it befell.
  void report(const std::string& message, bool known_to_all, Console& console);

 private:
  Group group_;
};

}  // namespace mezzo
