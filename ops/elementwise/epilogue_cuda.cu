// The epilogue and its way back as passes of their own.

#include <numeric>

#include "mezzo/ops/elementwise/epilogue.cuh"

namespace mezzo {
namespace {

// How many packs a thread has in flight.
constexpr int kDepth = 2;

template <class Loaded, class Fetch, class Use>
__device__ __forceinline__ void for_own_packs(int packs, Fetch fetch, Use use) {
  const int first = blockIdx.x * kDepth * kBlockThreads + threadIdx.x;
  Loaded loaded[kDepth];
  await_inputs();
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (first + k * kBlockThreads < packs) fetch(loaded[k], int64_t{first + k * kBlockThreads} * kPackSize);
  }
#pragma unroll
  for (int k = 0; k < kDepth; ++k) {
    if (const int pack = first + k * kBlockThreads; pack < packs) use(loaded[k], int64_t{pack} * kPackSize, pack);
  }
}

__global__ void __launch_bounds__(kBlockThreads)
    epilogue_kernel(const __grid_constant__ DeviceEpilogue epilogue, DeviceElements narrow, int packs, Divisor row) {
  for_own_packs<DeviceEpilogue::Loaded>(
      packs, [&](auto& loaded, int64_t offset) { epilogue.fetch(loaded, offset); },
      [&](auto& loaded, int64_t offset, int pack) {
        const Eight values = epilogue.apply(loaded, offset, row.split(pack) * kPackSize);
        if (!narrow) return;
        const Eight stored = narrow.put(offset, values);
        if (are_finite(stored)) return;
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) epilogue.flag.raise_if(is_finite(values[i]) && !is_finite(stored[i]));
      });
}

__global__ void __launch_bounds__(kBlockThreads)
    activation_kernel(Op op, DeviceElements x, DeviceElements shift, DeviceElements out, int packs, Divisor row,
                      OverflowFlag flag) {
  for_own_packs<RawPack>(
      packs, [&](RawPack& raw, int64_t offset) { x.fetch(raw, offset); },
      [&](RawPack& raw, int64_t offset, int pack) {
        Eight values = shifted(x, raw, shift, row.split(pack) * kPackSize);
        flag.raise_if(!are_finite(values));
        with_activation(op, [&](auto function) {
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) function(values[i]);
        });
        out.put(offset, values);
      });
}

struct DeviceGatePass {
  int64_t rows;
  int64_t width;
  int lanes;  // of threads along a row
  DeviceElements dy, other, g, x, gain, out, activated;
  Op activation;
  float* parts;
};

// A block takes a strip of columns, and blockIdx.y its share of the rows. kOnlySums reads dy and nothing else.
template <bool kOnlySums>
__global__ void __launch_bounds__(kBlockThreads, 2) gate_kernel(const __grid_constant__ DeviceGatePass pass) {
  constexpr int kRows = kOnlySums ? 8 : kDepth;
  __shared__ Eight of_thread[kBlockThreads];
  const int height = kBlockThreads / pass.lanes;
  const int level = threadIdx.x / pass.lanes;
  const int64_t column = (int64_t{blockIdx.x} * pass.lanes + threadIdx.x % pass.lanes) * kPackSize;
  const bool is_inside = level < height && column < pass.width;
  const bool has_gain = !kOnlySums && pass.gain;
  Eight sums[2] = {};
  await_inputs();
  const Eight gains = has_gain && is_inside ? pass.gain.load<kPackSize>(column) : Eight{};
  for (int64_t top = int64_t{blockIdx.y} * height * kRows + level; is_inside && top < pass.rows;
       top += int64_t{gridDim.y} * height * kRows) {
    struct {
      RawPack dy, other, x;
    } loaded[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (top + k * height >= pass.rows) continue;
      const int64_t offset = (top + k * height) * pass.width + column;
      pass.dy.fetch(loaded[k].dy, offset);
      if (!kOnlySums && pass.other) pass.other.fetch(loaded[k].other, offset);
      if (!kOnlySums && pass.x) pass.x.fetch(loaded[k].x, offset);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (top + k * height >= pass.rows) continue;
      const int64_t offset = (top + k * height) * pass.width + column;
      Eight g = pass.dy.unpack(loaded[k].dy);
      if (!kOnlySums && pass.other) {
        const Eight other = pass.other.unpack(loaded[k].other);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) g[i] += other[i];
      }
      if (!kOnlySums && pass.g) g = pass.g.put(offset, g);
      if (!kOnlySums && pass.x) {
        Eight x = pass.x.unpack(loaded[k].x);
        if (has_gain) {
#pragma unroll
          for (int i = 0; i < kPackSize; ++i) sums[1][i] = fmaf(g[i], x[i], sums[1][i]), g[i] *= gains[i];
        } else {
          with_activation(pass.activation, [&](auto function) {
#pragma unroll
            for (int i = 0; i < kPackSize; ++i) g[i] *= function(x[i]);
          });
          if (pass.activated) pass.activated.put(offset, x);
        }
        g = pass.out.put(offset, g);
      }
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[0][i] += g[i];
    }
  }
#pragma unroll
  for (int kind = 0; kind < 2; ++kind) {
    if (kind == 1 && !has_gain) break;
    __syncthreads();
    of_thread[threadIdx.x] = sums[kind];
    __syncthreads();
    const int64_t own = int64_t{blockIdx.x} * pass.lanes * kPackSize + threadIdx.x;
    if (threadIdx.x >= pass.lanes * kPackSize || own >= pass.width) continue;
    float total = 0;
    for (int above = 0; above < height; ++above)
      total += of_thread[above * pass.lanes + threadIdx.x / kPackSize][threadIdx.x % kPackSize];
    pass.parts[(blockIdx.y * (has_gain ? 2 : 1) + kind) * pass.width + own] = total;
  }
}

}  // namespace

void run_epilogue(Cuda, const EpiloguePass& pass) {
  const auto packs = static_cast<int>(pass.x.numel() / kPackSize);
  const Grid grid = grid_for(ceil_div(packs, kDepth));
  const Divisor row(pass.x.size(-1) / kPackSize);
  if (const std::optional<Op> op = pass.epilogue.activation) {
    launch(activation_kernel, grid, *op, DeviceElements(pass.x), DeviceElements(pass.epilogue.shift),
           DeviceElements(pass.out), packs, row, overflow_flag(pass.x.device()));
  } else {
    launch(epilogue_kernel, grid, DeviceEpilogue(pass, pass.x.device()), DeviceElements(pass.narrow), packs, row);
  }
}

Tensor run_gate(Cuda, const GatePass& pass) {
  const int64_t rows = pass.dy.numel() / pass.width;
  const int64_t packs = pass.width / kPackSize;
  const int lanes = static_cast<int>(packs <= kWarpSize ? packs : packs % kWarpSize == 0 ? kWarpSize : kWarpSize / 2);
  const int64_t across = ceil_div(packs, lanes);
  const int64_t slices =
      std::clamp<int64_t>(2 * cuda_context().sm_count / across, 1, ceil_div(rows * lanes, kBlockThreads * 8));
  Tensor parts = Tensor::empty({slices, pass.kinds_of_sums(), pass.width}, DType::kFloat32, pass.dy.device());
  using E = DeviceElements;
  launch(pass.g.defined() || pass.x.defined() ? gate_kernel<false> : gate_kernel<true>, {dim3(across, slices)},
         DeviceGatePass{rows, pass.width, lanes, E(pass.dy), E(pass.other), E(pass.g), E(pass.x), E(pass.gain),
                        E(pass.out), E(pass.activated), pass.activation.value_or(Op::kRelu), parts.data<float>()});
  return parts;
}

}  // namespace mezzo
