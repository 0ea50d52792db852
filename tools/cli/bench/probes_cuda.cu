#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/tools/cli/bench/probes.h"

namespace mezzo {
namespace {

__device__ float multiply_add(float x, float a, float b) { return fmaf(x, a, b); }
__device__ __half2 multiply_add(__half2 x, __half2 a, __half2 b) { return __hfma2(x, a, b); }

template <class T, int kLength>
__global__ void chain_kernel(T* x, int64_t packs, T a, T b) {
  constexpr int kLanes = 4;
  await_inputs();
  for_each_index(packs, [&](int64_t i) {
    Pack<T, kLanes> values = load_pack<kLanes>(x + i * kLanes);
#pragma unroll 64
    for (int link = 0; link < kLength; ++link) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) values[lane] = multiply_add(values[lane], a, b);
    }
    store_pack(x + i * kLanes, values);
  });
}

constexpr int kHops = 4096;
constexpr int kWordsPerLine = 32;

// A ring through all the lines, whose number is a power of two, in an order that no prefetcher follows.
__device__ uint32_t line_after(uint32_t line, uint32_t lines) {
  return (line * 1'664'525U + 1'013'904'223U) & (lines - 1);
}

__global__ void link_kernel(uint32_t* words, uint32_t lines) {
  await_inputs();
  for_each_index(lines, [&](int64_t line) { words[line * kWordsPerLine] = line_after(line, lines) * kWordsPerLine; });
}

// Each lap goes on where the last ended, and the last is timed.
template <class Load>
__device__ void chase(int laps, float* cycles, Load load) {
  uint32_t at = 0;
  for (int lap = 0; lap < laps; ++lap) {
    const long long start = clock64();
#pragma unroll 16
    for (int hop = 0; hop < kHops; ++hop) at = load(at);
    cycles[1] = static_cast<float>(at);
    cycles[0] = static_cast<float>(clock64() - start) / kHops;
  }
}

__global__ void chase_global_kernel(const uint32_t* words, int laps, float* cycles) {
  await_inputs();
  chase(laps, cycles, [&](uint32_t at) { return __ldcg(words + at); });
}

// The ring holds byte offsets, so that no arithmetic lies between two loads.
__global__ void chase_shared_kernel(float* cycles) {
  constexpr uint32_t kWords = 1024;
  __shared__ uint32_t words[kWords];
  await_inputs();
  for (uint32_t i = 0; i < kWords; ++i) words[i] = line_after(i, kWords) * sizeof(uint32_t);
  chase(2, cycles,
        [&](uint32_t at) { return *reinterpret_cast<volatile uint32_t*>(reinterpret_cast<char*>(words) + at); });
}

}  // namespace

void multiply_add_chain(Cuda, const Tensor& x, bool is_long) {
  const int64_t packs = x.bytes() / 16;
  const auto run = [&]<class T>(T a, T b) {
    launch(is_long ? chain_kernel<T, kLongChain> : chain_kernel<T, 1>, grid_for(packs), x.data<T>(), packs, a, b);
  };
  // Values flip about 0.25, and so neither grow nor settle.
  x.dtype() == DType::kFloat32 ? run(-1.0F, 0.5F) : run(__float2half2_rn(-1), __float2half2_rn(0.5F));
}

double load_latency(Cuda, MemoryLevel level, Device device) {
  const Tensor cycles = Tensor::empty({2}, DType::kFloat32, device);
  if (level == MemoryLevel::kShared) {
    launch(chase_shared_kernel, {1, 1}, cycles.data<float>());
    return cycles.values()[0];
  }
  // One ring is a lap long and stays in L2. The other takes 1 GiB, and no line of it comes twice.
  const uint32_t lines = level == MemoryLevel::kL2 ? kHops : 1 << 23;
  const Tensor words = Tensor::empty({lines, kWordsPerLine}, DType::kInt32, device);
  launch(link_kernel, grid_for(lines), words.data<uint32_t>(), lines);
  launch(chase_global_kernel, {1, 1}, words.data<uint32_t>(), 2, cycles.data<float>());
  return cycles.values()[0];
}

}  // namespace mezzo
