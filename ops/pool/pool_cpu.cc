#include <utility>

#include "mezzo/framework/runtime/thread_pool.h"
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

}  // namespace

void pool(Cpu, const Pooling& pooling) {
  const Tensor& input = pooling.x;
  const Elements in(input);
  const Elements out(pooling.out);
  const int64_t channels = input.size(3);
  const int64_t out_size = image_size(pooling.out);
  uint8_t* winners = pooling.winners.defined() ? pooling.winners.data<uint8_t>() : nullptr;
  parallel_for(input.size(0), 1, [&](int64_t image, int64_t) {
    const std::vector<float> x = in.read(image * image_size(input), image_size(input));
    std::vector<float> y(out_size);
    int64_t last_output = -1;
    for_each_tap(pooling.geometry, channels, [&](int64_t from, int64_t to, int place) {
      const bool first = std::exchange(last_output, to) != to;
      for (int64_t c = 0; c < channels; ++c) {
        if (winners == nullptr) {
          y[to + c] += x[from + c] * pooling.geometry.share();
        } else if (first || displaces(x[from + c], y[to + c])) {
          y[to + c] = x[from + c];
          winners[image * out_size + to + c] = static_cast<uint8_t>(place);
        }
      }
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
    for_each_tap(geometry, channels, [&](int64_t to, int64_t from, int place) {
      for (int64_t c = 0; c < channels; ++c) {
        if (places == nullptr) {
          result[to + c] += gradient[from + c] * geometry.share();
        } else if (places[image * out_size + from + c] == place) {
          result[to + c] += gradient[from + c];
        }
      }
    });
    out.write(image * image_size(dx), result);
  });
}

}  // namespace mezzo
