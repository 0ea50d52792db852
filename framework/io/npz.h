#pragma once

#include "mezzo/framework/io/safetensors.h"

namespace mezzo {

// The arrays that numpy.savez() wrote, with the types as safetensors names them. Throws InvalidInput with the file and
// the cause.
std::map<std::string, StoredTensor> read_npz(const std::filesystem::path& path);

}  // namespace mezzo
