// Rows that a few threads hold in registers, so that each direction takes one pass.

#include "mezzo/ops/elementwise/epilogue.cuh"
#include "mezzo/ops/elementwise/fp8_cast.cuh"
#include "mezzo/ops/row_norm/kernels.h"

namespace mezzo {
namespace {

constexpr int kThreads = 128;

// `lanes` neighbouring threads share a row, and a block's rows go in step.
struct HeldRows {
  explicit HeldRows(const Tensor& x) : width(static_cast<int>(x.size(-1))), count(x.numel() / width) {
    while (lanes < kThreads && lanes * 3 * kPackSize < width) lanes *= 2;
  }

  int packs() const { return static_cast<int>(ceil_div(width, lanes * kPackSize)); }
  constexpr int in_block() const { return kThreads / lanes; }
  __device__ int lane() const { return threadIdx.x & (lanes - 1); }
  __device__ int column_of(int pack) const { return (pack * lanes + lane()) * kPackSize; }

  template <int N>
  __device__ __forceinline__ Floats<N> sum(Floats<N> values) const {
    __shared__ Floats<N> of_warp[kThreads / kWarpSize];
    for (int step = min(lanes, kWarpSize) / 2; step > 0; step /= 2) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += __shfl_xor_sync(kFullWarp, values[i], step);
    }
    if (lanes <= kWarpSize) return values;
    __syncthreads();
    if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    values = {};
    for (int thread = threadIdx.x - lane(), end = thread + lanes; thread < end; thread += kWarpSize) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] += of_warp[thread / kWarpSize][i];
    }
    return values;
  }
  __device__ __forceinline__ bool any(bool holds) const {
    return lanes <= kWarpSize ? __any_sync(kFullWarp, holds) : __syncthreads_or(holds);
  }

  // L2 takes half of a 32-byte sector no faster than a whole one, so two lanes trade halves of their packs first.
  __device__ __forceinline__ void stream_floats(float* to, const Eight& values, bool is_inside) const {
    if (lanes == 1 || width % (2 * kPackSize) != 0) {
      if (is_inside) stream_out(to, values);
      return;
    }
    const bool is_odd = threadIdx.x % 2 == 1;
    Floats<4> of_even, of_odd;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float traded = __shfl_xor_sync(kFullWarp, is_odd ? values[i] : values[4 + i], 1);
      of_even[i] = is_odd ? traded : values[i];
      of_odd[i] = is_odd ? values[4 + i] : traded;
    }
    if (!is_inside) return;
    stream_out(to - 4 * is_odd, of_even);
    stream_out(to - 4 * is_odd + kPackSize, of_odd);
  }

  int width;
  int64_t count;
  int lanes = 1;
};

struct DeviceNorm {
  explicit DeviceNorm(const RowNorm& norm)
      : rows(norm.x),
        rule(norm.rule),
        x(norm.x),
        weight(data_or_null<float>(norm.weight)),
        bias(data_or_null<float>(norm.bias)),
        scales(norm.scales.data<RowScale>()) {}

  __device__ __forceinline__ Eight weights_at(int column) const {
    return weight != nullptr ? load_pack<kPackSize>(weight + column) : Eight{1, 1, 1, 1, 1, 1, 1, 1};
  }
  __device__ __forceinline__ Eight result_of(Eight normalized, const Eight& weights, int column) const {
    const Eight shifts = bias != nullptr ? load_pack<kPackSize>(bias + column) : Eight{};
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) normalized[i] = fmaf(normalized[i], weights[i], shifts[i]);
    return normalized;
  }

  HeldRows rows;
  RowNormRule rule;
  DeviceElements x;
  const float* weight;
  const float* bias;
  RowScale* scales;
};

enum class HeldForm : uint8_t {
  kAny,
  kCasts,   // it takes the first turn of a cast in place of writing `out`
  kHalves,  // with nothing before it but a check, which leaves registers for more rows in flight
};

// Turing's SMs hold only 1,024 threads.
#if __CUDA_ARCH__ >= 800
constexpr int kResidentHalves = 9;
#else
constexpr int kResidentHalves = 8;
#endif

constexpr int resident_forward_blocks(int packs, HeldForm form) {
  if (packs == 4) return form == HeldForm::kHalves ? 7 : 4;
  return form == HeldForm::kHalves ? kResidentHalves : form == HeldForm::kCasts ? 7 : 6;
}

// An FP32 result of `before` goes to `wide_sum`.
template <int kPacks, HeldForm kForm>
__global__ void __launch_bounds__(kThreads, resident_forward_blocks(kPacks, kForm))
    held_norm_kernel(const __grid_constant__ DeviceNorm norm, const __grid_constant__ DeviceEpilogue before,
                     float* wide_sum, DeviceElements out, const __grid_constant__ Fp8Cast cast) {
  constexpr bool kCasts = kForm == HeldForm::kCasts;
  const bool has_prologue = kForm != HeldForm::kHalves && before.x;
  const HeldRows& rows = norm.rows;
  const int64_t row = int64_t{blockIdx.x} * rows.in_block() + threadIdx.x / rows.lanes;
  const auto each_pack = [&](auto work) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      if (const int column = rows.column_of(pack); row < rows.count && column < rows.width)
        work(pack, column, row * rows.width + column);
    }
  };
  DeviceEpilogue::Loaded loaded[kPacks];
  Eight values[kPacks] = {};
  await_inputs();
  each_pack([&](int pack, int, int64_t offset) {
    has_prologue ? before.fetch<true>(loaded[pack], offset) : norm.x.fetch(loaded[pack].x, offset);
    if constexpr (kForm != HeldForm::kAny)
      loaded[pack].x.high = loaded[pack].residual.high = {};  // halves need no registers there
  });
  const Fp8Cast none{};
  [[maybe_unused]] Fp8Encoder<true> encoder(kCasts ? cast : none, false);
  each_pack([&](int pack, int column, int64_t offset) {
    values[pack] = has_prologue ? before.apply<true>(loaded[pack], offset, column) : norm.x.unpack(loaded[pack].x);
  });
  if (kForm == HeldForm::kAny && wide_sum != nullptr) {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) {
      const int column = rows.column_of(pack);
      rows.stream_floats(wide_sum + row * rows.width + column, values[pack], row < rows.count && column < rows.width);
    }
  }
  const auto sum = [&](auto term) {
    float total = 0;
    each_pack([&](int pack, int, int64_t) {
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) total += term(values[pack][i]);
    });
    return rows.sum<1>({total})[0];
  };
  const float first = norm.rule.op == Op::kLayerNorm ? rows.sum<1>({rows.lane() == 0 ? values[0][0] : 0})[0] : 0;
  const RowScale scale = norm.rule.measure(first, sum, [&](bool holds) { return rows.any(holds); });
  if (row < rows.count && rows.lane() == 0) norm.scales[row] = scale;
  // Only an inf or a NaN in the row leaves it no inverse.
  if constexpr (kForm == HeldForm::kHalves) before.flag.raise_if(before.x && !(scale.inverse > 0));
  each_pack([&](int pack, int column, int64_t offset) {
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[pack][i] = scale.normalized(values[pack][i]);
    const Eight result = norm.result_of(values[pack], norm.weights_at(column), column);
    if constexpr (kCasts) {
      const uint2 codes = encoder.encode(narrow<__half>(result), true);
      if (encoder.writes()) *reinterpret_cast<uint2*>(cast.straight + offset) = codes;
    } else {
      out.put(offset, result);
    }
  });
  if constexpr (kCasts) encoder.report(blockIdx.x == 0 && threadIdx.x == 0);
}

// X is the input's type, and Y the result's.
template <class X, class Y>
struct DeviceGradients {
  const X* x;
  const Y* dy;
  const X* earlier;
  X* dx;
  DeviceElements normalized;
  float* parts;
  const Y* branch;
  DeviceElements layer_scale;
  Y* of_branch;
};

// A pack as words, which the compiler does not take apart before they are used.
template <class T>
struct Words {
  __device__ __forceinline__ void load(const T* address) {
#pragma unroll
    for (size_t i = 0; i < sizeof(T) / 2; ++i) at[i] = stream_in(reinterpret_cast<const uint4*>(address) + i);
  }
  __device__ __forceinline__ Eight values() const { return widen(reinterpret_cast<const Pack<T, kPackSize>&>(at)); }

  uint4 at[sizeof(T) / 2];
};

constexpr int resident_blocks(int packs, bool has_branch) { return has_branch ? 2 : 6 - std::max(packs, 2); }

// A thread beyond the edge reads a pack within it, and takes its dy for 0.
template <int kPacks, class X, class Y, bool kHasBranch = false>
__global__ void __launch_bounds__(kThreads, resident_blocks(kPacks, kHasBranch))
    held_gradient_kernel(const __grid_constant__ DeviceNorm norm,
                         const __grid_constant__ DeviceGradients<X, Y> gradients) {
  __shared__ Eight of_thread[kPacks * kThreads];
  const HeldRows& rows = norm.rows;
  const int level = threadIdx.x / rows.lanes;
  const int in_block = rows.in_block();
  constexpr int kKinds = kinds_of_held_sums(sizeof(X) == 2, kHasBranch);
  Eight totals[kKinds][kPacks] = {};
  await_inputs();
  for (int64_t top = int64_t{blockIdx.x} * in_block; top < rows.count; top += int64_t{gridDim.x} * in_block) {
    const int64_t row = min(top + level, rows.count - 1);
    const auto each_pack = [&](auto work) {
#pragma unroll
      for (int pack = 0; pack < kPacks; ++pack) {
        const int column = min(rows.column_of(pack), rows.width - kPackSize);
        work(pack, column, row * rows.width + column, row == top + level && column == rows.column_of(pack));
      }
    };
    Words<X> inputs[kPacks];
    Words<Y> given[kPacks];
    Words<X> earlier[kPacks] = {};
    [[maybe_unused]] Words<Y> branch[kPacks];
    each_pack([&](int pack, int, int64_t offset, bool is_inside) {
      inputs[pack].load(gradients.x + offset);
      given[pack] = {};
      if (is_inside) given[pack].load(gradients.dy + offset);
      if (gradients.earlier != nullptr) earlier[pack].load(gradients.earlier + offset);
      if constexpr (kHasBranch) branch[pack].load(gradients.branch + offset);
    });
    // Few warps fit, and they have no registers for the next rows.
    if (const int64_t ahead = int64_t{gridDim.x} * in_block; row + ahead < rows.count && threadIdx.x % 4 == 0) {
      each_pack([&](int, int, int64_t own, bool) {
        const int64_t offset = own + ahead * rows.width;
        prefetch_line(gradients.x + offset);
        prefetch_line(gradients.dy + offset);
        if (gradients.earlier != nullptr) prefetch_line(gradients.earlier + offset);
        if constexpr (kHasBranch) prefetch_line(gradients.branch + offset);
      });
    }
    const RowScale scale = norm.scales[row];
    Eight normalized[kPacks];
    Eight weighted[kPacks];
    Floats<2> sums{};
    each_pack([&](int pack, int column, int64_t offset, bool is_inside) {
      Eight& x = normalized[pack] = inputs[pack].values();
      Eight& g = weighted[pack] = given[pack].values();
      const Eight weights = norm.weights_at(column);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) {
        x[i] = scale.normalized(x[i]);
        totals[0][pack][i] = fmaf(g[i], x[i], totals[0][pack][i]);
        totals[1][pack][i] += g[i];
        g[i] *= weights[i];
        sums[0] += g[i];
        sums[1] = fmaf(g[i], x[i], sums[1]);
      }
      if (gradients.normalized && is_inside) gradients.normalized.put(offset, norm.result_of(x, weights, column));
    });
    sums = rows.sum(sums);
    const RowDerivatives derivatives = norm.rule.derivatives(scale, sums[0], sums[1]);
    each_pack([&](int pack, int column, int64_t offset, bool is_inside) {
      Eight g = weighted[pack];
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) g[i] = derivatives.at(g[i], normalized[pack][i]);
      g = widen(narrow<X>(g));
      const Eight addends = earlier[pack].values();
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) g[i] += addends[i];
      const Pack<X, kPackSize> stored = narrow<X>(g);
      // Beside a branch's gradient, the stream's waits for the next norm.
      if constexpr (kHasBranch) rows.stream_floats(gradients.dx + offset, stored, is_inside);
      if (!is_inside) return;
      if constexpr (!kHasBranch) store_pack(gradients.dx + offset, stored);
      g = widen(stored);
      if constexpr (kHasBranch) {
        const Eight x = branch[pack].values();
        const Eight layer_scales = gradients.layer_scale.template load<kPackSize>(column);
#pragma unroll
        for (int i = 0; i < kPackSize; ++i)
          totals[3][pack][i] = fmaf(g[i], x[i], totals[3][pack][i]), g[i] *= layer_scales[i];
        const Pack<Y, kPackSize> gated = narrow<Y>(g);
        store_pack(gradients.of_branch + offset, gated);
        g = widen(gated);
      }
      if constexpr (kKinds > 2) {
#pragma unroll
        for (int i = 0; i < kPackSize; ++i) totals[2][pack][i] += g[i];
      }
    });
  }
#pragma unroll
  for (int kind = 0; kind < kKinds; ++kind) {
    __syncthreads();
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack)
      of_thread[(threadIdx.x - rows.lane()) * kPacks + pack * rows.lanes + rows.lane()] = totals[kind][pack];
    __syncthreads();
    for (int column = threadIdx.x; column < rows.width; column += kThreads) {
      float total = 0;
      for (int first = 0; first < kThreads; first += rows.lanes)
        total += of_thread[first * kPacks + column / kPackSize][column % kPackSize];
      gradients.parts[(blockIdx.x * kKinds + kind) * rows.width + column] = total;
    }
  }
}

}  // namespace

void normalize_held_rows(Cuda, const RowNorm& norm, const EpiloguePass& before, const Tensor& out,
                         const Fp8Cast& cast) {
  DeviceNorm on_device(norm);
  HeldRows& rows = on_device.rows;
  const bool is_of_halves = is_half(norm.x.dtype()) && !before.out.defined() && out.defined();
  // Where there are rows to spare, four packs a thread keep more bytes in flight than two.
  constexpr int64_t kManyElements = 1 << 23;
  if (is_of_halves && rows.packs() == 2 && rows.lanes > 1 && norm.x.numel() >= kManyElements) rows.lanes /= 2;
  const auto kernel_of = [&]<HeldForm kForm>(std::integral_constant<HeldForm, kForm>) {
    return rows.packs() <= 2   ? held_norm_kernel<2, kForm>
           : rows.packs() == 3 ? held_norm_kernel<3, kForm>
                               : held_norm_kernel<4, kForm>;
  };
  auto* kernel = kernel_of(std::integral_constant<HeldForm, HeldForm::kAny>());
  if (is_of_halves) kernel = kernel_of(std::integral_constant<HeldForm, HeldForm::kHalves>());
  if (!out.defined()) kernel = kernel_of(std::integral_constant<HeldForm, HeldForm::kCasts>());
  DeviceEpilogue epilogue(before, norm.x.device());
  float* wide_sum = before.out.defined() && before.out.dtype() == DType::kFloat32 ? before.out.data<float>() : nullptr;
  if (wide_sum != nullptr) epilogue.out = DeviceElements(DType::kFloat32);
  launch(kernel, {static_cast<unsigned>(ceil_div(rows.count, rows.in_block())), kThreads}, on_device, epilogue,
         wide_sum, DeviceElements(out), cast);
}

Tensor send_held_rows_back(Cuda, const RowNorm& norm, const RowGradients& gradients) {
  const DeviceNorm on_device(norm);
  const HeldRows& rows = on_device.rows;
  const ThroughScale& branch = gradients.branch;
  const bool has_branch = branch.x.defined();
  const int64_t blocks = std::min<int64_t>(ceil_div(rows.count, rows.in_block()),
                                           cuda_context().sm_count * resident_blocks(rows.packs(), has_branch));
  Tensor parts = Tensor::empty({blocks, kinds_of_held_sums(is_half(norm.x.dtype()), has_branch), rows.width},
                               DType::kFloat32, norm.x.device());
  const auto run = [&]<class X, class Y>(X, Y) {
    auto* kernel = rows.packs() <= 2   ? held_gradient_kernel<2, X, Y>
                   : rows.packs() == 3 ? held_gradient_kernel<3, X, Y>
                                       : held_gradient_kernel<4, X, Y>;
    if constexpr (sizeof(X) > sizeof(Y)) {
      if (has_branch)
        kernel = rows.packs() <= 2 ? held_gradient_kernel<2, X, Y, true> : held_gradient_kernel<3, X, Y, true>;
    }
    launch(kernel, {static_cast<unsigned>(blocks), kThreads}, on_device,
           DeviceGradients<X, Y>{norm.x.data<X>(), gradients.dy.data<Y>(), data_or_null<X>(gradients.earlier),
                                 gradients.dx.data<X>(), DeviceElements(gradients.normalized), parts.data<float>(),
                                 data_or_null<Y>(branch.x), DeviceElements(branch.scale), data_or_null<Y>(branch.dx)});
  };
  with_float_type(gradients.dy.dtype(),
                  [&](auto of_dy) { norm.x.dtype() == DType::kFloat32 ? run(0.0F, of_dy) : run(of_dy, of_dy); });
  return parts;
}

}  // namespace mezzo
