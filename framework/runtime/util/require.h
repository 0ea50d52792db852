#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "mezzo/framework/runtime/error.h"
#include "mezzo/framework/runtime/util/text.h"

namespace mezzo {

template <class Kind = InvalidInput, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Kind(escape_controls(fmt::format(message, std::forward<Args>(args)...)));
}

template <class Kind = InvalidInput, class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail<Kind>(message, std::forward<Args>(args)...);
}

}  // namespace mezzo
