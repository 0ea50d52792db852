#include <unordered_set>

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {
namespace {

__global__ void fill_kernel(DeviceElements out, int64_t count, float value) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) {
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = value;
    out.store(offset, values);
  });
}

__global__ void convert_kernel(DeviceElements in, DeviceElements out, int64_t count) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) { out.store(offset, in.load<N>(offset)); });
}

template <int N>
__device__ void add_at(DeviceElements a, DeviceElements b, DeviceElements out, int64_t offset) {
  Floats<N> sum = a.load<N>(offset);
  const Floats<N> addend = b.load<N>(offset);
  for (int i = 0; i < N; ++i) sum[i] += addend[i];
  out.store(offset, sum);
}

__global__ void add_kernel(DeviceElements a, DeviceElements b, DeviceElements out, int64_t count) {
  await_inputs();
  for_each_pack(count, [&]<int N>(Int<N>, int64_t offset) { add_at<N>(a, b, out, offset); });
}

// As many accumulations as fit in a kernel's 4 KB of arguments. Each has a run of blocks to itself.
struct AccumulationBatch {
  static constexpr int kCapacity = 88;
  DeviceElements totals[kCapacity];
  DeviceElements addends[kCapacity];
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
  const DeviceElements total = batch.totals[entry];
  const DeviceElements addend = batch.addends[entry];
  const int64_t offset = (int64_t{blockIdx.x - batch.first_blocks[entry]} * kBlockThreads + threadIdx.x) * kPackSize;
  if (offset + kPackSize <= batch.counts[entry]) return add_at<kPackSize>(total, addend, total, offset);
  for (int64_t i = offset; i < batch.counts[entry]; ++i) add_at<1>(total, addend, total, i);
}

}  // namespace

void fill(Cuda, const Tensor& tensor, float value) {
  launch(fill_kernel, grid_for_packs(tensor.numel()), DeviceElements(tensor), tensor.numel(), value);
}

void convert(Cuda, const Tensor& from, const Tensor& to) {
  launch(convert_kernel, grid_for_packs(to.numel()), DeviceElements(from), DeviceElements(to), to.numel());
}

void add_tensors(Cuda, const Tensor& a, const Tensor& b, const Tensor& out) {
  launch(add_kernel, grid_for_packs(out.numel()), DeviceElements(a), DeviceElements(b), DeviceElements(out),
         out.numel());
}

void accumulate(Cuda, std::span<const Accumulation> accumulations) {
  while (!accumulations.empty()) {
    AccumulationBatch batch{};
    std::unordered_set<void*> totals;  // two additions to one total must not share a launch
    for (const auto& [total, addend] : accumulations) {
      if (batch.size == AccumulationBatch::kCapacity || !totals.insert(total.data()).second) break;
      const int entry = batch.size++;
      batch.totals[entry] = DeviceElements(total);
      batch.addends[entry] = DeviceElements(addend);
      batch.counts[entry] = total.numel();
      batch.first_blocks[entry + 1] = batch.first_blocks[entry] + grid_for_packs(total.numel()).blocks.x;
    }
    launch(accumulate_kernel, {batch.first_blocks[batch.size]}, batch);
    accumulations = accumulations.subspan(batch.size);
  }
}

}  // namespace mezzo
