#include "mezzo/framework/tensor/pass.cuh"
#include "mezzo/ops/elementwise/sample_scale.h"
#include "mezzo/ops/pool/kernels.h"
#include "mezzo/ops/pool/locator.cuh"

namespace mezzo {
namespace {

// With kSide, every window has that side and lies inside the image, so all its loads can be in flight at once.
template <class T, int N, bool kMaximum, int kSide>
__global__ void __launch_bounds__(kBlockThreads) pool_kernel(PoolGeometry geometry, Locator outputs, const T* x,
                                                             uint8_t* winners, T* out, bool checks, OverflowFlag flag) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  for_each_index(outputs.count, [&](int64_t from_end) {
    const int pack = outputs.count - 1 - static_cast<int>(from_end);  // the end of x is still in L2
    const auto [image, p, q, channel] = outputs.of(pack);
    const T* first = x + image * rows.length * columns.length * outputs.channels + channel;
    const auto pixel_at = [&](int h, int w) {
      return load_pack<N>(first + (h * columns.length + w) * outputs.channels);
    };
    const int top = rows.begin_of(p);
    const int left = columns.begin_of(q);
    const int bottom = rows.end_of(p);
    const int right = columns.end_of(q);
    Floats<N> result;
    int places[N];
    for (int i = 0; i < N; ++i) result[i] = kMaximum ? -INFINITY : 0, places[i] = geometry.place_in(p, q, top, left);
    bool all_are_finite = true;
    const auto take = [&](const Floats<N>& values, int place) {
      all_are_finite &= are_finite(values);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (!kMaximum) {
          result[i] = fmaf(values[i], geometry.share(), result[i]);
        } else if (displaces(values[i], result[i])) {
          result[i] = values[i];
          places[i] = place;
        }
      }
    };
    if constexpr (kSide > 0) {
      Pack<T, N> window[kSide * kSide];
#pragma unroll
      for (int k = 0; k < kSide * kSide; ++k) window[k] = pixel_at(top + k / kSide, left + k % kSide);
#pragma unroll
      for (int k = 0; k < kSide * kSide; ++k) take(widen(window[k]), k);
    } else {
      for (int h = top; h < bottom; ++h) {
#pragma unroll 4
        for (int w = left; w < right; ++w) take(widen(pixel_at(h, w)), geometry.place_in(p, q, h, w));
      }
    }
    if (const int lowest = rows.end_of_gap(p), last = columns.end_of_gap(q);
        checks && (lowest > bottom || last > right)) {
      for (int h = top; h < lowest; ++h) {
#pragma unroll 1
        for (int w = h < bottom ? right : left; w < last; ++w) all_are_finite &= are_finite(widen(pixel_at(h, w)));
      }
    }
    flag.raise_if(checks && !all_are_finite);
    Pack<uint8_t, N> bytes;
    for (int i = 0; i < N; ++i) bytes[i] = places[i];
    if constexpr (kMaximum) store_pack(winners + pack * N, bytes);
    store_pack(out + pack * N, narrow<T>(result));
  });
}

// Of 2x2 windows that lie edge to edge. A thread takes one, or what is left of a square at an odd end.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    unpool_squares_kernel(PoolGeometry geometry, Locator squares, const T* dy, const uint8_t* winners, T* dx) {
  await_inputs();
  const int height = geometry.rows.length;
  const int width = geometry.columns.length;
  for_each_index(squares.count, [&](int64_t pack) {
    const auto [image, p, q, channel] = squares.of(static_cast<int>(pack));
    Pack<T, N> gradient{};
    Pack<uint8_t, N> places{};
    if (p < height / 2 && q < width / 2) {
      const int offset = ((image * (height / 2) + p) * (width / 2) + q) * squares.channels + channel;
      gradient = load_pack<N>(dy + offset);
      places = load_pack<N>(winners + offset);
    }
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      const int h = 2 * p + place / 2;
      const int w = 2 * q + place % 2;
      Pack<T, N> own;
#pragma unroll
      for (int i = 0; i < N; ++i) own[i] = places[i] == place ? gradient[i] : T{};
      if (h < height && w < width)
        store_pack(dx + ((image * height + h) * width + w) * squares.channels + channel, own);
    }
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

bool is_maximum_of_squares(const PoolGeometry& geometry, const Tensor& winners) {
  const auto fits = [](const PoolAxis& axis) { return axis.size == 2 && axis.stride == 2 && axis.padding == 0; };
  return winners.defined() && fits(geometry.rows) && fits(geometry.columns);
}

}  // namespace

void pool(Cuda cuda, const Pooling& pooling) {
  if (is_mean_of_samples(pooling.geometry, pooling.winners) && has_packed_samples(pooling.x))
    return sum_samples(cuda, pooling.x, {}, pooling.geometry.share(), pooling.out);
  with_channel_packs(pooling.x, [&]<class T, int N>(T, Int<N>) {
    const Locator outputs(pooling.out.shape(), N);
    auto* kernel = pooling.winners.defined() ? pool_kernel<T, N, true, 0> : pool_kernel<T, N, false, 0>;
    if (is_maximum_of_squares(pooling.geometry, pooling.winners)) kernel = pool_kernel<T, N, true, 2>;
    launch(kernel, grid_for(outputs.count), pooling.geometry, outputs, pooling.x.data<T>(),
           data_or_null<uint8_t>(pooling.winners), pooling.out.data<T>(), pooling.checks,
           overflow_flag(pooling.x.device()));
  });
}

void unpool(Cuda, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx) {
  const auto& [rows, columns] = geometry;
  with_channel_packs(dx, [&]<class T, int N>(T, Int<N>) {
    if (is_maximum_of_squares(geometry, winners)) {
      const Locator squares({dx.size(0), ceil_div(rows.length, 2), ceil_div(columns.length, 2), dx.size(3)}, N);
      return launch(unpool_squares_kernel<T, N>, grid_for(squares.count), geometry, squares, dy.data<T>(),
                    winners.data<uint8_t>(), dx.data<T>());
    }
    const Locator inputs(dx.shape(), N);
    launch(unpool_kernel<T, N>, grid_for(inputs.count), geometry, inputs, Divisor(rows.stride), Divisor(columns.stride),
           rows.windows(), columns.windows(), dy.data<T>(), data_or_null<uint8_t>(winners), dx.data<T>());
  });
}

MEZZO_GPU_PASS(WinnersPass);

}  // namespace mezzo
