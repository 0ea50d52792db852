// Rows of any width, at a block for each.

#include "mezzo/ops/reduce/rows.cuh"
#include "mezzo/ops/row_norm/kernels.h"

namespace mezzo {
namespace {

template <int N>
__device__ Floats<N> load_or(const float* vector, int64_t column, float otherwise) {
  if (vector != nullptr) return load_pack<N>(vector + column);
  Floats<N> values;
  for (int i = 0; i < N; ++i) values[i] = otherwise;
  return values;
}

// A row is read several times, but from the first-level cache.
template <int N>
__global__ void normalize_rows_kernel(Rows<N> x, RowNormRule rule, const float* weight, const float* bias,
                                      RowScale* scales, DeviceElements out) {
  x.each([&](int64_t row) {
    const RowScale scale = rule.measure(x.elements.get(row * x.width), [&](auto term) {
      return x.sum(row, [&](int64_t, float value) { return term(value); });
    });
    if (threadIdx.x == 0) scales[row] = scale;
    x.packs_along(row, [&](int64_t column, Floats<N> values) {
      const Floats<N> weights = load_or<N>(weight, column, 1);
      const Floats<N> shifts = load_or<N>(bias, column, 0);
      for (int i = 0; i < N; ++i) values[i] = scale.normalized(values[i]) * weights[i] + shifts[i];
      out.store(row * x.width + column, values);
    });
  });
}

template <int N>
__global__ void row_norm_gradient_kernel(Rows<N> x, RowNormRule rule, const float* weight, const RowScale* scales,
                                         DeviceElements dy, DeviceElements dx) {
  x.each([&](int64_t row) {
    const RowScale scale = scales[row];
    const auto weighted = [&](int64_t column) {
      Floats<N> g = dy.load<N>(row * x.width + column);
      const Floats<N> weights = load_or<N>(weight, column, 1);
      for (int i = 0; i < N; ++i) g[i] *= weights[i];
      return g;
    };
    float sum = 0;
    float products = 0;
    x.packs_along(row, [&](int64_t column, const Floats<N>& values) {
      const Floats<N> g = weighted(column);
      for (int i = 0; i < N; ++i) {
        sum += g[i];
        products += g[i] * scale.normalized(values[i]);
      }
    });
    sum = block_reduce(sum);
    products = block_reduce(products);
    x.packs_along(row, [&](int64_t column, const Floats<N>& values) {
      Floats<N> g = weighted(column);
      for (int i = 0; i < N; ++i) g[i] = rule.input_gradient(scale, values[i], g[i], sum, products);
      dx.store(row * x.width + column, g);
    });
  });
}

// A block for each part.
template <int N>
__global__ void weight_parts_kernel(Rows<N> x, const RowScale* scales, DeviceElements dy, float* parts) {
  await_inputs();
  for (int64_t column = threadIdx.x * N; column < x.width; column += blockDim.x * N) {
    Floats<N> totals{};
#pragma unroll 4
    for (int64_t row = blockIdx.x; row < x.count; row += gridDim.x) {
      const Floats<N> values = x.elements.template load<N>(row * x.width + column);
      const Floats<N> g = dy.load<N>(row * x.width + column);
      const RowScale scale = scales[row];
      for (int i = 0; i < N; ++i) totals[i] += g[i] * scale.normalized(values[i]);
    }
    store_pack(parts + blockIdx.x * x.width + column, totals);
  }
}

template <class Work>
void with_rows(const Tensor& x, Work work) {
  x.size(-1) % kPackSize == 0 ? work(Rows<kPackSize>(x)) : work(Rows<1>(x));
}

}  // namespace

void normalize_rows(Cuda, const RowNorm& norm, const Tensor& out) {
  with_rows(norm.x, [&]<int N>(const Rows<N>& x) {
    launch(normalize_rows_kernel<N>, x.grid(), x, norm.rule, data_or_null<float>(norm.weight),
           data_or_null<float>(norm.bias), norm.scales.data<RowScale>(), DeviceElements(out));
  });
}

void row_norm_gradient(Cuda, const RowNorm& norm, const Tensor& dy, const Tensor& dx) {
  with_rows(norm.x, [&]<int N>(const Rows<N>& x) {
    launch(row_norm_gradient_kernel<N>, x.grid(), x, norm.rule, data_or_null<float>(norm.weight),
           norm.scales.data<RowScale>(), DeviceElements(dy), DeviceElements(dx));
  });
}

void row_norm_weight_parts(Cuda, const RowNorm& norm, const Tensor& dy, const Tensor& parts) {
  with_rows(norm.x, [&]<int N>(const Rows<N>& x) {
    launch(weight_parts_kernel<N>, {static_cast<unsigned>(parts.size(0)), x.grid().threads}, x,
           norm.scales.data<RowScale>(), DeviceElements(dy), parts.data<float>());
  });
}

}  // namespace mezzo
