#pragma once

#include <string_view>

// Of these headers. The library's soname holds the first two, so a program is built again when either changes.
// NOLINTBEGIN(modernize-macro-to-enum): #if cannot read an enum.
#define MEZZO_VERSION_MAJOR 0
#define MEZZO_VERSION_MINOR 3
#define MEZZO_VERSION_PATCH 0
// NOLINTEND(modernize-macro-to-enum)
#define MEZZO_VERSION "0.3.0"

namespace mezzo {

// MEZZO_VERSION of the library that was loaded.
std::string_view library_version();

}  // namespace mezzo
