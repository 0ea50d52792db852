#include <algorithm>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/elementwise/kernels.h"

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

void map_elements(Cpu, const Map& map) {
  const Operand first(map.a, 0);
  const Operand second(map.b, map.constant);
  const Operand gradient(map.dy, 0);
  const Elements out(map.out);
  parallel_for(map.out.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    std::vector<float> a = first.read(begin, end - begin);
    const std::vector<float> b = second.read(begin, end - begin);
    const std::vector<float> dy = gradient.read(begin, end - begin);
    for (size_t i = 0; i < a.size(); ++i) a[i] = map_element(map.op, map.result, a[i], b[i], dy[i]);
    out.write(begin, a);
  });
}

}  // namespace mezzo
