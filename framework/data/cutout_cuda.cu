#include "mezzo/framework/data/cutout_cuda.h"
#include "mezzo/framework/runtime/device/launch.cuh"

namespace mezzo {
namespace {

// A thread for each pixel, and blockIdx.y for the image. It filters in FP32 and rounds once.
__global__ void __launch_bounds__(kBlockThreads) cutout_kernel(const CutoutJob* jobs, int channels) {
  const CutoutJob job = jobs[blockIdx.y];
  const int pixel = blockIdx.x * kBlockThreads + threadIdx.x;
  const int y = pixel / job.width;
  const int x = pixel - y * job.width;
  if (y >= job.height) return;
  const AxisFilter::Footprint rows = job.down.at(y);
  const AxisFilter::Footprint columns = job.across.at(x);
  float sums[3] = {};
  float total = 0;
  for (int r = 0; r < static_cast<int>(job.down.count); ++r) {
    const uint8_t* source = job.picture + ((rows.first + r) * job.across.length + columns.first) * 3;
    for (int s = 0; s < static_cast<int>(job.across.count); ++s) {
      const float weight = rows.weight(r) * columns.weight(s);
      total += weight;
      for (int c = 0; c < 3; ++c) sums[c] = fmaf(weight, __ldg(source + 3 * s + c), sums[c]);
    }
  }
  uint8_t rgb[3];
  for (int c = 0; c < 3; ++c) rgb[c] = static_cast<uint8_t>(fminf(fmaxf(sums[c] / total + 0.5F, 0), 255));
  uint8_t* out = job.image + job.orientation.place_of(y, x, job.height, job.width) * channels;
  if (channels == 1) {
    *out = luma(rgb);
  } else {
    for (int c = 0; c < 3; ++c) out[c] = rgb[c];
  }
}

}  // namespace

void cut_out(const CutoutJob* jobs, int64_t count, int64_t pixels, int64_t channels, cudaStream_t stream) {
  cutout_kernel<<<dim3(grid_for(pixels).blocks.x, count), kBlockThreads, 0, stream>>>(jobs, static_cast<int>(channels));
  check_cuda(cudaGetLastError(), "launching a kernel");
}

}  // namespace mezzo
