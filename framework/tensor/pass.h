#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {

// A kernel that both back ends share. A pass has a `size`, and a portable at(i) that does the work of one index. For a
// GPU, a .cu file includes pass.cuh and names the pass in MEZZO_GPU_PASS.

template <class Pass>
void run_pass(Cpu, const Pass& pass) {
  parallel_for(pass.size, 1 << 12, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) pass.at(i);
  });
}

template <class Pass>
void run_pass(Cuda, const Pass& pass);

// `make` takes the addresses, which it may do only within a kernel's scope.
template <class Make>
void run_pass(Device device, Make make) {
  dispatch(device, [&](auto backend) {
    if (const auto pass = make(); pass.size > 0) run_pass(backend, pass);
  });
}

}  // namespace mezzo
