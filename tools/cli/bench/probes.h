#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Kernels that measure the GPU, and compute nothing of use.

// Puts each element of an FP32 or FP16 tensor through 1 or kLongChain multiply-adds in that type, in place. FP16 goes
// two to an instruction, as half2.
inline constexpr int kLongChain = 1024;
void multiply_add_chain(Cuda, const Tensor& x, bool is_long);

enum class MemoryLevel : uint8_t { kShared, kL2, kDevice };
// Clock cycles for a load whose address is the result of the one before.
double load_latency(Cuda, MemoryLevel level, Device device);

}  // namespace mezzo
