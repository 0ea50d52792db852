// A convolution with one filter to a channel, whose matrix products would be a single column wide.

#include <algorithm>

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/conv/kernels.h"

namespace mezzo {
namespace {

std::vector<float> transposed(const std::vector<float>& matrix, int64_t rows) {
  const int64_t columns = std::ssize(matrix) / rows;
  std::vector<float> result(matrix.size());
  for (int64_t i = 0; i < std::ssize(matrix); ++i) result[i % columns * rows + i / columns] = matrix[i];
  return result;
}

// The three arrays of one image, each with the channels innermost. A pass adds the product of two to the third.
struct DepthwiseImage {
  void add_products(const ConvGeometry& geometry, ConvPass pass) {
    const auto& [batch, rows, columns, channels, out_channels, groups] = geometry;
    std::vector<float> padding(channels);
    float* output = y.data();
    for (int64_t row = 0; row < rows.out_length(); ++row) {
      for (int64_t column = 0; column < columns.out_length(); ++column, output += channels) {
        float* tap = taps.data();
        for (int64_t r = 0; r < rows.filter; ++r) {
          const int64_t h = row * rows.stride - rows.padding + r * rows.dilation;
          for (int64_t s = 0; s < columns.filter; ++s, tap += channels) {
            const int64_t w = column * columns.stride - columns.padding + s * columns.dilation;
            const bool inside = h >= 0 && h < rows.length && w >= 0 && w < columns.length;
            float* input = inside ? &x[(h * columns.length + w) * channels] : padding.data();
            if (pass == ConvPass::kForward) add(output, input, tap, channels);
            if (pass == ConvPass::kInputGradient) add(input, output, tap, channels);
            if (pass == ConvPass::kWeightGradient) add(tap, input, output, channels);
          }
        }
      }
    }
  }

  static void add(float* __restrict sum, const float* a, const float* b, int64_t count) {
    for (int64_t i = 0; i < count; ++i) sum[i] += a[i] * b[i];
  }

  std::vector<float> x;
  std::vector<float> taps;
  std::vector<float> y;
};

}  // namespace

void convolve_depthwise(Cpu cpu, const ConvTask& task, const Tensor& result) {
  const ConvGeometry& geometry = task.geometry;
  const int64_t x_size = geometry.rows.length * geometry.columns.length * geometry.groups;
  const int64_t y_size = geometry.out_pixels() / geometry.batch * geometry.groups;
  const int64_t weights = geometry.patch_size() * geometry.groups;
  const bool of_weight = task.pass == ConvPass::kWeightGradient;
  const std::vector<float> taps =
      of_weight ? std::vector<float>(weights) : transposed(Elements(task.weight).read(0, weights), geometry.groups);
  const Tensor of_each_image = of_weight ? Tensor::empty({geometry.batch, weights}) : Tensor();
  const Elements x(task.x);
  const Elements dy(task.dy);
  const Elements out(of_weight ? of_each_image : result);
  parallel_for(geometry.batch, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      DepthwiseImage image{
          task.pass == ConvPass::kInputGradient ? std::vector<float>(x_size) : x.read(n * x_size, x_size), taps,
          task.pass == ConvPass::kForward ? std::vector<float>(y_size) : dy.read(n * y_size, y_size)};
      image.add_products(geometry, task.pass);
      if (task.pass == ConvPass::kForward) out.write(n * y_size, image.y);
      if (task.pass == ConvPass::kInputGradient) out.write(n * x_size, image.x);
      if (of_weight) out.write(n * weights, transposed(image.taps, geometry.patch_size()));
    }
  });
  if (of_weight) sum_rows(cpu, of_each_image, result);
}

}  // namespace mezzo
