#include <utility>

#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/pool/kernels.h"

namespace mezzo {
namespace {

// Calls work(input, output, place) with the offsets, within one image, of each pixel of each window and of its result.
template <class Work>
void for_each_tap(const PoolGeometry& geometry, int64_t channels, Work work) {
  const auto& [rows, columns] = geometry;
  int64_t output = 0;
  for (int p = 0; p < rows.windows(); ++p) {
    for (int q = 0; q < columns.windows(); ++q, output += channels) {
      for (int h = rows.begin_of(p); h < rows.end_of(p); ++h) {
        for (int w = columns.begin_of(q); w < columns.end_of(q); ++w) {
          work((int64_t{h} * columns.length + w) * channels, output, geometry.place_in(p, q, h, w));
        }
      }
    }
  }
}

int64_t image_size(const Tensor& images) { return images.numel() / images.size(0); }

// These take one pixel's channels. They have no branch, so that the compiler can use vectors.
void add_share(const float* __restrict from, float share, float* __restrict to, int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) to[c] += from[c] * share;
}

void keep_larger(const float* __restrict x, float* __restrict best, uint8_t* __restrict winners, uint8_t place,
                 int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    const bool wins = displaces(x[c], best[c]);
    const uint8_t winner = winners[c];
    best[c] = wins ? x[c] : best[c];
    winners[c] = wins ? place : winner;
  }
}

void add_where_won(const float* __restrict dy, const uint8_t* __restrict winners, uint8_t place, float* __restrict dx,
                   int64_t channels) {
  for (int64_t c = 0; c < channels; ++c) {
    const float gradient = dy[c];
    dx[c] += winners[c] == place ? gradient : 0;
  }
}

}  // namespace

void pool(Cpu, const Pooling& pooling) {
  const Tensor& input = pooling.x;
  const Elements in(input);
  const Elements out(pooling.out);
  const int64_t channels = input.size(3);
  const int64_t out_size = image_size(pooling.out);
  uint8_t* winners = pooling.winners.defined() ? pooling.winners.data<uint8_t>() : nullptr;
  const OverflowFlag flag = overflow_flag(input.device());
  parallel_for(input.size(0), 1, [&](int64_t image, int64_t) {
    const std::vector<float> x = in.read(image * image_size(input), image_size(input));
    flag.raise_if(pooling.checks && !are_finite(x));
    std::vector<float> y(out_size);
    int64_t last_output = -1;
    for_each_tap(pooling.geometry, channels, [&](int64_t from, int64_t to, uint8_t place) {
      if (winners == nullptr) return add_share(&x[from], pooling.geometry.share(), &y[to], channels);
      uint8_t* places = winners + image * out_size + to;
      if (std::exchange(last_output, to) == to) return keep_larger(&x[from], &y[to], places, place, channels);
      std::copy_n(&x[from], channels, &y[to]);
      std::fill_n(places, channels, place);
    });
    out.write(image * out_size, y);
  });
}

void unpool(Cpu, const PoolGeometry& geometry, const Tensor& dy, const Tensor& winners, const Tensor& dx) {
  const Elements in(dy);
  const Elements out(dx);
  const int64_t channels = dy.size(3);
  const int64_t out_size = image_size(dy);
  const uint8_t* places = winners.defined() ? winners.data<uint8_t>() : nullptr;
  parallel_for(dy.size(0), 1, [&](int64_t image, int64_t) {
    const std::vector<float> gradient = in.read(image * out_size, out_size);
    std::vector<float> result(image_size(dx));
    for_each_tap(geometry, channels, [&](int64_t to, int64_t from, uint8_t place) {
      if (places == nullptr) return add_share(&gradient[from], geometry.share(), &result[to], channels);
      add_where_won(&gradient[from], places + image * out_size + from, place, &result[to], channels);
    });
    out.write(image * image_size(dx), result);
  });
}

}  // namespace mezzo
