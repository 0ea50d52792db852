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

constexpr int kTransposedSide = 64;

// A copy that reads along one axis and writes along another. `others` has a size of 1 for both.
struct Transposition {
  struct Side {
    int64_t size;
    int64_t stride;  // in the tensor whose neighbours do not lie along it
    unsigned tiles = ceil_div(size, kTransposedSide);
  };

  StridedCopy others;
  Side read;
  Side written;
};

// A tile passes through shared memory, so that a warp both loads and stores neighbours.
template <size_t kBytes>
__global__ void __launch_bounds__(kBlockThreads) transpose_kernel(const __grid_constant__ Transposition task) {
  constexpr int kLinesAtOnce = kBlockThreads / kTransposedSide;
  __shared__ Word<kBytes> tile[kTransposedSide][kTransposedSide + 4 / kBytes];
  const auto& [others, read, written] = task;
  const int64_t first_read = int64_t{blockIdx.x % read.tiles} * kTransposedSide;
  const int64_t first_written = int64_t{blockIdx.x / read.tiles % written.tiles} * kTransposedSide;
  const auto [from, to] = others.locate(blockIdx.x / read.tiles / written.tiles);
  const int reads = static_cast<int>(min(read.size - first_read, int64_t{kTransposedSide}));
  const int writes = static_cast<int>(min(written.size - first_written, int64_t{kTransposedSide}));
  const int lane = threadIdx.x % kTransposedSide;
  const int top = threadIdx.x / kTransposedSide;
  const char* source = others.from + from + (first_written + top) * written.stride + (first_read + lane) * kBytes;
  char* target = others.to + to + (first_read + top) * read.stride + (first_written + lane) * kBytes;
  await_inputs();
  Word<kBytes> loaded[kTransposedSide / kLinesAtOnce] = {};
#pragma unroll
  for (int line = 0; line < kTransposedSide; line += kLinesAtOnce, source += kLinesAtOnce * written.stride) {
    if (lane < reads && top + line < writes)
      loaded[line / kLinesAtOnce] = *reinterpret_cast<const Word<kBytes>*>(source);
  }
#pragma unroll
  for (int line = 0; line < kTransposedSide; line += kLinesAtOnce) tile[top + line][lane] = loaded[line / kLinesAtOnce];
  __syncthreads();
#pragma unroll
  for (int line = 0; line < kTransposedSide; line += kLinesAtOnce, target += kLinesAtOnce * read.stride) {
    if (lane < writes && top + line < reads) *reinterpret_cast<Word<kBytes>*>(target) = tile[lane][top + line];
  }
}

bool copy_in_tiles(const StridedCopy& copy) {
  const auto long_axis_along = [&](int64_t StridedCopy::Offsets::* tensor) {
    int axis = copy.axes - 1;
    while (axis > 0 && (copy.strides[axis].*tensor != copy.word || copy.sizes[axis] < kLeastTransposedSide)) --axis;
    return axis;
  };
  const int read = long_axis_along(&StridedCopy::Offsets::from);
  const int written = long_axis_along(&StridedCopy::Offsets::to);
  if ((copy.word != 2 && copy.word != 4) || read == 0 || written == 0 || read == written) return false;
  Transposition task{
      copy, {copy.sizes[read], copy.strides[read].to}, {copy.sizes[written], copy.strides[written].from}};
  task.others.sizes[read] = task.others.sizes[written] = 1;
  const int64_t blocks = copy.words / task.read.size / task.written.size * task.read.tiles * task.written.tiles;
  launch(copy.word == 2 ? transpose_kernel<2> : transpose_kernel<4>, {static_cast<unsigned>(blocks)}, task);
  return true;
}

}  // namespace

void copy_words(Cuda, const StridedCopy& copy) {
  if (copy_in_tiles(copy)) return;
  constexpr void (*kByPowerOfTwo[])(StridedCopy) = {strided_copy_kernel<1>, strided_copy_kernel<2>,
                                                    strided_copy_kernel<4>, strided_copy_kernel<8>,
                                                    strided_copy_kernel<16>};
  launch(kByPowerOfTwo[__builtin_ctzll(copy.word)], grid_for(copy.words), copy);
}

}  // namespace mezzo
