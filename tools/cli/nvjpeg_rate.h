#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "mezzo/framework/runtime/backend.h"

namespace mezzo {

enum class NvjpegBackend : uint8_t { kHardware, kCudaCores };

// Images a second that nvJPEG decodes this batch of files at, from memory and with no crop or resize: a bound on any
// loader built on it. Throws MachineError if it is not installed, or the GPU or a file does not suit the back end.
double nvjpeg_rate(Cuda, NvjpegBackend backend, std::span<const std::string> files, double seconds);

}  // namespace mezzo
