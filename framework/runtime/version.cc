#include "mezzo/framework/runtime/version.h"

namespace mezzo {

std::string_view library_version() { return MEZZO_VERSION; }

}  // namespace mezzo
