#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/dropout/kernels.h"

namespace mezzo {

void draw_key(Cpu, uint64_t seed, const Tensor& counter, const Tensor& key) {
  *key.data<uint64_t>() = next_key(seed, *counter.data<DrawCounter>());
}

void drop(Cpu, const Tensor& x, const Tensor& key, DropRule rule, const Tensor& out) {
  const Elements from(x);
  const Elements to(out);
  const uint64_t bits = *key.data<uint64_t>();
  parallel_for(x.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    std::vector<float> values = from.read(begin, end - begin);
    for (int64_t i = begin; i < end; ++i) values[i - begin] *= rule.factor(bits, i);
    to.write(begin, values);
  });
}

}  // namespace mezzo
