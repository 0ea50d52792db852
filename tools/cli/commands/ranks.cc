#include "mezzo/tools/cli/commands/ranks.h"

#include <fmt/format.h>

#include "mezzo/framework/distributed/world.h"

namespace mezzo {

const Group& Ranks::join(const GroupOptions& options, Console& console) {
  group_ = Group::join(options);
  console.quiet = group_.rank() > 0;
  console.is_forwarded = group_.is_launched();
  return group_;
}

void Ranks::report(const std::string& message, bool known_to_all, Console& console) {
  const bool alone =
      !known_to_all && !(group_.is_launched() && group_.world()->has_failed_together && !group_.world()->broken);
  if (alone) {
    group_.abandon();
    console.quiet = false;
  }
  console.notice(
      fmt::format("mezzo: {}{}", alone && group_.size() > 1 ? fmt::format("rank {}: ", group_.rank()) : "", message));
}

}  // namespace mezzo
