#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/pool/kernels.h"

namespace mezzo {
namespace {

struct Place {
  int image;
  int row;
  int column;
  int channel;
};

// Finds the place of a thread's pack in a tensor of images.
class Locator {
 public:
  Locator(const Tensor& images, int pack_size)
      : count(static_cast<int>(images.numel() / pack_size)),
        channels(static_cast<int>(images.size(3))),
        pack_size_(pack_size),
        packs_(channels / pack_size),
        width_(images.size(2)),
        height_(images.size(1)) {}

  __device__ Place of(int pack) const {
    const int channel = packs_.split(pack) * pack_size_;
    const int column = width_.split(pack);
    const int row = height_.split(pack);
    return {pack, row, column, channel};
  }

  int count;
  int channels;

 private:
  int pack_size_;
  Divisor packs_;
  Divisor width_;
  Divisor height_;
};

// Windows are read in tiles of kTile by kTile, whose loads are all in flight at once.
constexpr int kTile = 3;

template <class T, int N, bool kMaximum>
__global__ void __launch_bounds__(kBlockThreads) pool_kernel(PoolGeometry geometry, Locator outputs, const T* x,
                                                             const float* coefficients, bool relu, uint8_t* winners, T* out) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  const int64_t from_end = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (from_end >= outputs.count) return;
  const int pack = outputs.count - 1 - static_cast<int>(from_end);  // the end of x is still in L2
  const auto [image, p, q, channel] = outputs.of(pack);
  NormPack<N> norm;
  if (coefficients != nullptr) norm = {coefficients, outputs.channels, channel};
  const T* pixels = x + image * rows.length * columns.length * outputs.channels + channel;

  Floats<N> result;
  int places[N];
  for (int i = 0; i < N; ++i) {
    result[i] = kMaximum ? -INFINITY : 0;
    places[i] = geometry.place_in(p, q, rows.begin_of(p), columns.begin_of(q));
  }
  // Tiles are a row high where a window is wider than one, so that the first of equal values still wins.
  const int tile_rows = columns.size <= kTile || !kMaximum ? kTile : 1;
  for (int top = rows.begin_of(p); top < rows.end_of(p); top += tile_rows) {
    for (int left = columns.begin_of(q); left < columns.end_of(q); left += kTile) {
      const auto each_tap = [&](auto work) {
#pragma unroll
        for (int k = 0; k < kTile * kTile; ++k) {
          const int h = top + k / kTile;
          const int w = left + k % kTile;
          if (k / kTile < tile_rows && h < rows.end_of(p) && w < columns.end_of(q)) work(k, h, w);
        }
      };
      Pack<T, N> tile[kTile * kTile];
      each_tap([&](int k, int h, int w) { tile[k] = load_pack<N>(pixels + (h * columns.length + w) * outputs.channels); });
      each_tap([&](int k, int h, int w) {
        const Floats<N> values = coefficients != nullptr ? norm.apply(tile[k]) : widen(tile[k]);
        const int place = geometry.place_in(p, q, h, w);
#pragma unroll
        for (int i = 0; i < N; ++i) {
          if (!kMaximum) {
            result[i] = fmaf(relu ? rectify(values[i]) : values[i], geometry.share(), result[i]);
          } else if (displaces(values[i], result[i])) {
            result[i] = values[i];
            places[i] = place;
          }
        }
      });
    }
  }
  if constexpr (kMaximum) {
    // ReLU can follow the maximum. That changes the winner only where the ReLU is shut, and passes no gradient.
    Pack<uint8_t, N> bytes;
    for (int i = 0; i < N; ++i) {
      bytes[i] = places[i];
      if (relu) result[i] = rectify(result[i]);
    }
    store_pack(winners + pack * N, bytes);
  }
  store_pack(out + pack * N, narrow<T>(result));
}

template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads)
    unpool_kernel(PoolGeometry geometry, Locator inputs, Divisor row_stride, Divisor column_stride, int height, int width,
                  const T* dy, const uint8_t* winners, T* dx) {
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

void pool(Cuda, const Pooling& pooling) {
  with_channel_packs(pooling.x, [&]<class T, int N>(T, Int<N>) {
    const Locator outputs(pooling.out, N);
    launch(pooling.winners.defined() ? pool_kernel<T, N, true> : pool_kernel<T, N, false>, grid_for(outputs.count),
           pooling.geometry, outputs, pooling.x.data<T>(), data_or_null<float>(pooling.coefficients), pooling.relu,
           data_or_null<uint8_t>(pooling.winners), pooling.out.data<T>());
  });
}

void unpool(Cuda, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx) {
  const auto& [rows, columns] = geometry;
  with_channel_packs(dx, [&]<class T, int N>(T, Int<N>) {
    const Locator inputs(dx, N);
    launch(unpool_kernel<T, N>, grid_for(inputs.count), geometry, inputs, Divisor(rows.stride), Divisor(columns.stride),
           rows.windows(), columns.windows(), dy.data<T>(), data_or_null<uint8_t>(winners), dx.data<T>());
  });
}

}  // namespace mezzo
