#pragma once

#include <nlohmann/json.hpp>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

// Of a file that anybody may have written. Copying a value recurses, so deep nesting would overflow the stack: it is
// InvalidInput, in the name of `what`. Text that is no JSON throws the library's own exception.
inline nlohmann::json parse_json(std::string_view text, std::string_view what) {
  constexpr int kMaxDepth = 64;
  return nlohmann::json::parse(text, [&](int depth, nlohmann::json::parse_event_t, const nlohmann::json&) {
    require(depth <= kMaxDepth, "{} is nested over {} deep", what, kMaxDepth);
    return true;
  });
}

}  // namespace mezzo
