#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {
namespace {

template <size_t kBytes>
__global__ void strided_copy_kernel(const __grid_constant__ StridedCopy copy) {
  await_inputs();
  for_each_index(copy.words, [&](int64_t i) {
    const auto [from, to] = copy.locate(i);
    *reinterpret_cast<Word<kBytes>*>(copy.to + to) = *reinterpret_cast<const Word<kBytes>*>(copy.from + from);
  });
}

}  // namespace

void copy_words(Cuda, const StridedCopy& copy) {
  constexpr void (*kByPowerOfTwo[])(StridedCopy) = {strided_copy_kernel<1>, strided_copy_kernel<2>,
                                                    strided_copy_kernel<4>, strided_copy_kernel<8>,
                                                    strided_copy_kernel<16>};
  launch(kByPowerOfTwo[__builtin_ctzll(copy.word)], grid_for(copy.words), copy);
}

}  // namespace mezzo
