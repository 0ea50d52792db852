#include "mezzo/ops/dropout/kernels.h"

namespace mezzo {

void draw_key(Cpu, uint64_t seed, const Tensor& counter, const Tensor& key) {
  *key.data<uint64_t>() = next_key(seed, *counter.data<DrawCounter>());
}

}  // namespace mezzo
