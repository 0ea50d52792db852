// What the precompiled kernels and the generated ones share.

#pragma once

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;

// See launch_kernel().
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace mezzo
