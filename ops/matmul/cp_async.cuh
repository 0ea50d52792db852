#pragma once

// cp.async: copies into shared memory that pass through no register. They need compute capability 8.0.

#include <cstdint>

namespace mezzo {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts copying a piece of 16 bytes; zeros unless `present`.
__device__ __forceinline__ void copy_piece([[maybe_unused]] uint32_t to, [[maybe_unused]] const void* from,
                                           [[maybe_unused]] bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
#endif
}

}  // namespace mezzo
