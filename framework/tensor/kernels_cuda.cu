#include <unordered_set>

#include "mezzo/framework/tensor/addend.cuh"
#include "mezzo/framework/tensor/any_elements.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {
namespace {

// A thread writes 16 bytes. A whole pack of FP32 would go out as two half sectors, at half the speed.
template <int N>
__global__ void fill_kernel(DeviceElements out, int64_t count, float value) {
  await_inputs();
  Floats<N> values;
  for (int i = 0; i < N; ++i) values[i] = value;
  for_each_index(ceil_div(count, N), [&](int64_t pack) {
    if ((pack + 1) * N <= count) return out.store(pack * N, values);
#pragma unroll 1
    for (int64_t i = pack * N; i < count; ++i) out.set(i, value);
  });
}

__global__ void convert_kernel(DeviceElements in, DeviceElements out, int64_t count) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) { out.store(offset, in.load<N>(offset)); });
}

__global__ void convert_watched_kernel(DeviceElements in, DeviceElements out, int64_t count, bool may_mask,
                                       OverflowFlag flag) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) {
    const Floats<N> given = in.load<N>(offset);
    out.store(offset, given);
    const Floats<N> stored = out.rounded(given);
    if (are_finite(stored)) return;
    for (int i = 0; i < N; ++i) flag.raise_if(overflows_in_cast(given[i], stored[i], may_mask));
  });
}

__global__ void check_finite_kernel(DeviceElements x, int64_t count, OverflowFlag flag) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) { flag.raise_if(!are_finite(x.load<N>(offset))); });
}

template <int N>
__device__ Floats<N> plus(Floats<N> sum, const Floats<N>& addend) {
  for (int i = 0; i < N; ++i) sum[i] += addend[i];
  return sum;
}

__global__ void add_kernel(DeviceElements a, DeviceElements b, DeviceElements out, int64_t count) {
  await_inputs();
  for_each_pack(count,
                [&]<int N>(Int<N>, int64_t offset) { out.store(offset, plus(a.load<N>(offset), b.load<N>(offset))); });
}

template <int N>
__device__ void add_to(float* total, const DeviceAddend& addend, int64_t offset) {
  if (const int64_t source = addend.source_of(offset); source >= 0)
    store_pack(total + offset, plus(load_pack<N>(total + offset), addend.values.load<N>(source)));
}

// Accumulations that travel as one kernel's arguments. Each has a run of blocks to itself.
struct AccumulationBatch {
  static constexpr int kCapacity = 88;
  float* totals[kCapacity];
  float* reached[kCapacity];
  DeviceAddend addends[kCapacity];
  int64_t counts[kCapacity];
  unsigned first_blocks[kCapacity + 1];
  int size;
};

__global__ void accumulate_kernel(const __grid_constant__ AccumulationBatch batch) {
  int entry = 0;
  for (int step = 64; step > 0; step /= 2) {
    if (entry + step < batch.size && batch.first_blocks[entry + step] <= blockIdx.x) entry += step;
  }
  await_inputs();
  float* total = batch.totals[entry];
  const DeviceAddend& addend = batch.addends[entry];
  const int64_t offset = (int64_t{blockIdx.x - batch.first_blocks[entry]} * kBlockThreads + threadIdx.x) * kPackSize;
  if (offset == 0 && batch.reached[entry] != nullptr) *batch.reached[entry] = 1;
  if (offset + kPackSize <= batch.counts[entry]) return add_to<kPackSize>(total, addend, offset);
  for (int64_t i = offset; i < batch.counts[entry]; ++i) add_to<1>(total, addend, i);
}

}  // namespace

void fill(Cuda, const Tensor& tensor, float value) {
  const bool is_wide = size_of(tensor.dtype()) == 4;
  launch(is_wide ? fill_kernel<4> : fill_kernel<kPackSize>, grid_for(ceil_div(tensor.numel(), is_wide ? 4 : kPackSize)),
         DeviceElements(tensor), tensor.numel(), value);
}

void convert(Cuda, const Tensor& from, const Tensor& to) {
  launch(convert_kernel, grid_for_packs(to.numel()), DeviceElements(from), DeviceElements(to), to.numel());
}

void convert_watched(Cuda, const Tensor& from, const Tensor& to, bool may_mask) {
  launch(convert_watched_kernel, grid_for_packs(to.numel()), DeviceElements(from), DeviceElements(to), to.numel(),
         may_mask, overflow_flag(to.device()));
}

void check_finite(Cuda, const Tensor& x) {
  launch(check_finite_kernel, grid_for_packs(x.numel()), DeviceElements(x), x.numel(), overflow_flag(x.device()));
}

void add_tensors(Cuda, const Tensor& a, const Tensor& b, const Tensor& out) {
  launch(add_kernel, grid_for_packs(out.numel()), DeviceElements(a), DeviceElements(b), DeviceElements(out),
         out.numel());
}

void accumulate(Cuda, std::span<const Accumulation> accumulations) {
  while (!accumulations.empty()) {
    AccumulationBatch batch{};
    std::unordered_set<void*> totals;  // two additions to one total must not share a launch
    for (const Accumulation& each : accumulations) {
      const Tensor& total = each.total;
      if (batch.size == AccumulationBatch::kCapacity || !totals.insert(total.data()).second) break;
      const int entry = batch.size++;
      batch.totals[entry] = total.data<float>();
      batch.reached[entry] = each.reached;
      batch.addends[entry] = DeviceAddend(each);
      batch.counts[entry] = total.numel();
      batch.first_blocks[entry + 1] = batch.first_blocks[entry] + grid_for_packs(total.numel()).blocks.x;
    }
    launch(accumulate_kernel, {batch.first_blocks[batch.size]}, batch);
    accumulations = accumulations.subspan(batch.size);
  }
}

MEZZO_GPU_PASS(ConvertPass);
MEZZO_GPU_PASS(RangePass<float>);
MEZZO_GPU_PASS(RangePass<int64_t>);
MEZZO_GPU_PASS(KeyPass);
MEZZO_GPU_PASS(RandomPass);

}  // namespace mezzo
