#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/ops/dropout/weight_drop.h"

namespace mezzo {

void weight_drop_factors(Cpu, const Tensor& key, float probability, const Tensor& out) {
  const uint64_t bits = *key.data<uint64_t>();
  auto* factors = out.data<float>();
  const int queries = static_cast<int>(out.size(2));
  const int keys = static_cast<int>(out.size(3));
  parallel_for(out.size(0) * out.size(1), 1, [&](int64_t head, int64_t) {
    const WeightDrop drop(bits, head, keys, probability);
    for (int query = 0; query < queries; ++query) {
      for (int column = 0; column < keys; ++column)
        factors[(head * queries + query) * keys + column] = drop.factor(query, column);
    }
  });
}

}  // namespace mezzo
