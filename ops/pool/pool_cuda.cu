#include "mezzo/ops/elementwise/sample_gain.h"
#include "mezzo/ops/pool/kernels.h"
#include "mezzo/ops/pool/locator.cuh"

namespace mezzo {
namespace {

template <class T, int N, bool kMaximum>
__global__ void __launch_bounds__(kBlockThreads) pool_kernel(PoolGeometry geometry, Locator outputs, const T* x,
                                                             uint8_t* winners, T* out, bool checks, OverflowFlag flag) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  for_each_index(outputs.count, [&](int64_t pack) {
    const auto [image, p, q, channel] = outputs.of(static_cast<int>(pack));
    Floats<N> result;
    Pack<uint8_t, N> places;
    for (int i = 0; i < N; ++i) {
      result[i] = kMaximum ? -INFINITY : 0;
      places[i] = geometry.place_in(p, q, rows.begin_of(p), columns.begin_of(q));
    }
    const int bottom = checks ? rows.end_of_gap(p) : rows.end_of(p);
    const int right = checks ? columns.end_of_gap(q) : columns.end_of(q);
    bool all_are_finite = true;
    for (int h = rows.begin_of(p); h < bottom; ++h) {
      const T* row = x + (image * rows.length + h) * columns.length * outputs.channels + channel;
#pragma unroll 4
      for (int w = columns.begin_of(q); w < right; ++w) {
        const Floats<N> values = widen(load_pack<N>(row + w * outputs.channels));
        all_are_finite &= are_finite(values);
        if (h >= rows.end_of(p) || w >= columns.end_of(q)) continue;
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (!kMaximum) {
            result[i] = fmaf(values[i], geometry.share(), result[i]);
          } else if (displaces(values[i], result[i])) {
            result[i] = values[i];
            places[i] = geometry.place_in(p, q, h, w);
          }
        }
      }
    }
    flag.raise_if(checks && !all_are_finite);
    if constexpr (kMaximum) store_pack(winners + pack * N, places);
    store_pack(out + pack * N, narrow<T>(result));
  });
}

template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    unpool_kernel(PoolGeometry geometry, Locator inputs, Divisor row_stride, Divisor column_stride, int height,
                  int width, const T* dy, const uint8_t* winners, T* dx) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  for_each_index(inputs.count, [&](int64_t pack) {
    const auto [image, h, w, channel] = inputs.of(static_cast<int>(pack));
    Floats<N> total{};
    for (int p = min(row_stride.quotient(h + rows.padding), height - 1); p >= 0 && rows.end_of(p) > h; --p) {
      for (int q = min(column_stride.quotient(w + columns.padding), width - 1); q >= 0 && columns.end_of(q) > w; --q) {
        const int offset = ((image * height + p) * width + q) * inputs.channels + channel;
        const Floats<N> gradient = widen(load_pack<N>(dy + offset));
        if (winners == nullptr) {
          for (int i = 0; i < N; ++i) total[i] = fmaf(gradient[i], geometry.share(), total[i]);
          continue;
        }
        const Pack<uint8_t, N> places = load_pack<N>(winners + offset);
        const int place = geometry.place_in(p, q, h, w);
        for (int i = 0; i < N; ++i) total[i] += places[i] == place ? gradient[i] : 0;
      }
    }
    store_pack(dx + pack * N, narrow<T>(total));
  });
}

}  // namespace

void pool(Cuda cuda, const Pooling& pooling) {
  if (is_mean_of_samples(pooling.geometry, pooling.winners) && has_packed_samples(pooling.x))
    return sum_samples(cuda, pooling.x, {}, pooling.geometry.share(), pooling.out);
  with_channel_packs(pooling.x, [&]<class T, int N>(T, Int<N>) {
    const Locator outputs(pooling.out.shape(), N);
    launch(pooling.winners.defined() ? pool_kernel<T, N, true> : pool_kernel<T, N, false>, grid_for(outputs.count),
           pooling.geometry, outputs, pooling.x.data<T>(), data_or_null<uint8_t>(pooling.winners),
           pooling.out.data<T>(), pooling.checks, overflow_flag(pooling.x.device()));
  });
}

void unpool(Cuda, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx) {
  const auto& [rows, columns] = geometry;
  with_channel_packs(dx, [&]<class T, int N>(T, Int<N>) {
    const Locator inputs(dx.shape(), N);
    launch(unpool_kernel<T, N>, grid_for(inputs.count), geometry, inputs, Divisor(rows.stride), Divisor(columns.stride),
           rows.windows(), columns.windows(), dy.data<T>(), data_or_null<uint8_t>(winners), dx.data<T>());
  });
}

}  // namespace mezzo
