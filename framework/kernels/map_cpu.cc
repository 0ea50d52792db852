#include <algorithm>

#include "mezzo/framework/kernels/vectors.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {
namespace {

class Operand {
 public:
  Operand(const Tensor& tensor, float constant)
      : elements_(tensor), period_(tensor.defined() ? tensor.numel() : 0), constant_(constant) {}

  std::vector<float> read(int64_t offset, int64_t count) const {
    std::vector<float> values(count, constant_);
    for (int64_t done = 0; elements_ && done < count;) {
      const int64_t at = (offset + done) % period_;
      const int64_t run = std::min(count - done, period_ - at);
      elements_.read(at, std::span(values).subspan(done, run));
      done += run;
    }
    return values;
  }

 private:
  Elements elements_;
  int64_t period_;
  float constant_;
};

}  // namespace

bool sees_overflow(const MapWatch& watch, std::span<const float> a, std::span<const float> b,
                   std::span<const float> stored) {
  if (are_finite(stored) && (!watch.checks_a || are_finite(a)) && (!watch.checks_b || are_finite(b))) return false;
  for (size_t i = 0; i < stored.size(); ++i) {
    if (watch.sees(a[i], b[i], stored[i])) return true;
  }
  return false;
}

void map_elements(Cpu, const Map& map) {
  const Operand first(map.a, 0);
  const Operand second(map.b, map.rule.b);
  const Operand third(map.third, map.rule.c);
  const Elements out(map.out);
  const uint64_t* key = map.key.defined() ? map.key.data<uint64_t>() : nullptr;
  const OverflowFlag flag = overflow_flag(map.out.device());
  parallel_for(map.out.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    const std::vector<float> a = first.read(begin, end - begin);
    std::vector<float> b = second.read(begin, end - begin);
    for (int64_t i = begin; key != nullptr && i < end; ++i) b[i - begin] = map.drop.factor(*key, i);
    std::vector<float> values = third.read(begin, end - begin);
    apply_in_vectors(map.rule, a, b, values);
    out.write(begin, values);
    if (!map.watch) return;
    out.read(begin, values);
    flag.raise_if(sees_overflow(*map.watch, a, b, values));
  });
}

}  // namespace mezzo
