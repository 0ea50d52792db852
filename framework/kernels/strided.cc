#include "mezzo/framework/kernels/strided.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

void copy_strided(const Shape& sizes, const Tensor& from, const Layout& source, const Tensor& to,
                  const Layout& target) {
  if (std::ranges::count(sizes, 0) > 0) return;
  dispatch(to.device(), [&](auto backend) {
    // The first axis is that of an element's bytes.
    const int64_t element = size_of(to.dtype());
    StridedCopy copy{from.data<char>() + source.offset * element, to.data<char>() + target.offset * element};
    copy.sizes[0] = copy.words = element;
    copy.strides[0] = {1, 1};
    int last = 0;
    for (size_t axis = sizes.size(); axis-- > 0;) {
      if (sizes[axis] == 1) continue;
      const StridedCopy::Offsets stride{source.strides[axis] * element, target.strides[axis] * element};
      copy.words *= sizes[axis];
      if (stride.from == copy.strides[last].from * copy.sizes[last] &&
          stride.to == copy.strides[last].to * copy.sizes[last]) {
        copy.sizes[last] *= sizes[axis];
        continue;
      }
      require(++last < StridedCopy::kMaxAxes, "{}: shape {} has over {} axes that move apart", thread_context().work.op,
              sizes, StridedCopy::kMaxAxes - 1);
      copy.sizes[last] = sizes[axis];
      copy.strides[last] = stride;
    }
    copy.axes = last + 1;

    copy.word = std::gcd(widest_word(backend), std::gcd(source.offset, target.offset) * element);
    copy.word = std::gcd(copy.word, copy.sizes[0]);
    for (int axis = 1; axis < copy.axes; ++axis)
      copy.word = std::gcd(copy.word, std::gcd(copy.strides[axis].from, copy.strides[axis].to));
    copy.sizes[0] /= copy.word;
    copy.words /= copy.word;
    copy.strides[0] = {copy.word, copy.word};
    copy_words(backend, copy);
  });
}

Tensor gather_strided(const Shape& shape, const Tensor& from, const Layout& source) {
  Tensor out = Tensor::empty(shape, from.dtype(), from.device());
  copy_strided(shape, from, source, out, {strides_of(shape)});
  return out;
}

void copy_words(Cpu, const StridedCopy& copy) {
  // Locating a word takes divisions, so it is done once for each run along the innermost axis that moves.
  const int axis = copy.axes > 1 && copy.sizes[0] == 1 ? 1 : 0;
  parallel_for(copy.words, ceil_div(1 << 15, copy.word), [&](int64_t begin, int64_t end) {
    while (begin < end) {
      const int64_t count = std::min(end - begin, copy.sizes[axis] - begin % copy.sizes[axis]);
      const auto [from, to] = copy.locate(begin);
      const auto copy_run = [source = copy.from + from, target = copy.to + to, step = copy.strides[axis],
                             count](int64_t word) {
        for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * step.to, source + i * step.from, word);
      };
      // A size that the compiler knows is one move, not a call.
      copy.word == 2 ? copy_run(2) : copy.word == 4 ? copy_run(4) : copy_run(copy.word);
      begin += count;
    }
  });
}

}  // namespace mezzo
