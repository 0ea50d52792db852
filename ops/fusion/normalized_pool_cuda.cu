#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/fusion/normalized_pool.h"
#include "mezzo/ops/pool/locator.cuh"

namespace mezzo {
namespace {

constexpr int kMaxWindow = 3;

template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, 3)
    pick_kernel(PoolGeometry geometry, Locator outputs, const T* x, const float* coefficients, bool relu,
                uint8_t* winners, T* raw, T* out, OverflowFlag flag) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  const int64_t from_end = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (from_end >= outputs.count) return;
  const int pack = outputs.count - 1 - static_cast<int>(from_end);  // the end of x is still in L2
  const auto [image, p, q, channel] = outputs.of(pack);

  // A tap outside the window repeats one inside it, which cannot then displace itself.
  Pack<T, N> window[kMaxWindow * kMaxWindow];
  int places[kMaxWindow * kMaxWindow];
#pragma unroll
  for (int k = 0; k < kMaxWindow * kMaxWindow; ++k) {
    const int h = min(rows.begin_of(p) + k / kMaxWindow, rows.end_of(p) - 1);
    const int w = min(columns.begin_of(q) + k % kMaxWindow, columns.end_of(q) - 1);
    window[k] = load_pack<N>(x + ((image * rows.length + h) * columns.length + w) * outputs.channels + channel);
    places[k] = geometry.place_in(p, q, h, w);
  }
  const Floats<N> scale = load_pack<N>(coefficients + kScale * outputs.channels + channel);
  Floats<N> chosen;
  Floats<N> losers;
  Pack<uint8_t, N> bytes;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float sign = copysignf(1, scale[i]);
    float best = sign * static_cast<float>(window[0][i]);
    float worst = best;
    int place = places[0];
#pragma unroll
    for (int k = 1; k < kMaxWindow * kMaxWindow; ++k) {
      const float value = sign * static_cast<float>(window[k][i]);
      if (displaces(value, best)) best = value, place = places[k];
      worst = fminf(worst, value);
    }
    losers[i] = sign * worst;
    chosen[i] = sign * best;
    bytes[i] = place;
  }
  const NormPack<N> norm(coefficients, outputs.channels, channel);
  Floats<N> result = norm.apply(narrow<T>(chosen));
  // If both ends of a window fit, so does all between.
  flag.raise_if(!are_finite(result) || !are_finite(norm.apply(narrow<T>(losers))));
  for (int i = 0; i < N; ++i) result[i] = relu ? rectify(result[i]) : result[i];
  store_pack(winners + pack * N, bytes);
  store_pack(raw + pack * N, narrow<T>(chosen));
  store_pack(out + pack * N, narrow<T>(result));
}

// A thread takes a cell: the 2x2 inputs at the start of a window. Only that window, and the ones before it, reach them.
// Their gradient rounds to T once gathered, as it would if it were stored.
template <class T, int N>
__global__ void __launch_bounds__(kBlockThreads, 2)
    scatter_kernel(PoolGeometry geometry, Locator cells, int height, int width, const T* x, const T* g,
                   const uint8_t* winners, const float* coefficients, const float* terms, T* dx) {
  await_inputs();
  const auto& [rows, columns] = geometry;
  const int64_t pack = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (pack >= cells.count) return;
  const auto [image, p, q, channel] = cells.of(static_cast<int>(pack));

  Pack<T, N> inputs[4];
  int offsets[4];
  Pack<T, N> gradients[4] = {};
  Pack<uint8_t, N> places[4] = {};
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int h = rows.start_of(p) + k / 2;
    const int w = columns.start_of(q) + k % 2;
    const bool inside = h >= 0 && h < rows.length && w >= 0 && w < columns.length;
    offsets[k] = inside ? ((image * rows.length + h) * columns.length + w) * cells.channels + channel : -1;
    if (inside) inputs[k] = load_pack<N>(x + offsets[k]);

    const int window_row = p - k / 2;
    const int window_column = q - k % 2;
    if (window_row < 0 || window_row >= height || window_column < 0 || window_column >= width) continue;
    const int offset = ((image * height + window_row) * width + window_column) * cells.channels + channel;
    gradients[k] = load_pack<N>(g + offset);
    places[k] = load_pack<N>(winners + offset);
  }
  const NormPack<N> norm(coefficients, cells.channels, channel);
  const TermsPack<N> through(terms, cells.channels, channel);
#pragma unroll
  for (int input = 0; input < 4; ++input) {
    Floats<N> total{};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int r = k / 2 * 2 + input / 2;
      const int s = k % 2 * 2 + input % 2;
      if (r >= kMaxWindow || s >= kMaxWindow) continue;
      const int place = r < rows.size && s < columns.size ? r * columns.size + s : -1;
#pragma unroll
      for (int i = 0; i < N; ++i) total[i] += places[k][i] == place ? static_cast<float>(gradients[k][i]) : 0;
    }
    if (offsets[input] >= 0)
      store_pack(dx + offsets[input], through.input_gradient_of(widen(narrow<T>(total)), inputs[input], norm));
  }
}

}  // namespace

Tensor pool_normalized(Cuda, const NormalizedPool& pooling) {
  const BackwardEpilogue& epilogue = pooling.epilogue;
  Tensor out = empty_like(epilogue.x);
  with_channel_packs(out, [&]<class T, int N>(T, Int<N>) {
    const Locator outputs(out.shape(), N);
    launch(pick_kernel<T, N>, grid_for(outputs.count), pooling.geometry, outputs, pooling.x.data<T>(),
           epilogue.coefficients.data<float>(), epilogue.relu_from_x, pooling.winners.data<uint8_t>(),
           epilogue.x.data<T>(), out.data<T>(), overflow_flag(out.device()));
  });
  return out;
}

Tensor unpool_normalized(Cuda, const NormalizedPool& pooling, const Tensor& g, const Tensor& terms) {
  const auto cells_along = [](const PoolAxis& axis) { return ceil_div(axis.length + axis.padding, 2); };
  const PoolGeometry& geometry = pooling.geometry;
  Tensor dx = empty_like(pooling.x);
  with_channel_packs(dx, [&]<class T, int N>(T, Int<N>) {
    const Locator cells({dx.size(0), cells_along(geometry.rows), cells_along(geometry.columns), dx.size(3)}, N);
    launch(scatter_kernel<T, N>, grid_for(cells.count), geometry, cells, geometry.rows.windows(),
           geometry.columns.windows(), pooling.x.data<T>(), g.data<T>(), pooling.winners.data<uint8_t>(),
           pooling.epilogue.coefficients.data<float>(), terms.data<float>(), dx.data<T>());
  });
  return dx;
}

}  // namespace mezzo
