#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// Of a number, or of a list of them.
template <class Value>
uint64_t fold_hash(uint64_t hash, const Value& value) {
  if constexpr (std::is_floating_point_v<Value>) {
    return random_bits(hash, std::bit_cast<uint64_t>(static_cast<double>(value)));
  } else if constexpr (std::is_scalar_v<Value>) {
    return random_bits(hash, static_cast<uint64_t>(value));
  } else {
    for (const auto& part : value) hash = fold_hash(hash, part);
    return random_bits(hash, value.size());
  }
}

}  // namespace mezzo
