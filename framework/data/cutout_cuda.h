#pragma once

#include "mezzo/framework/image/cutout.h"
#include "mezzo/framework/image/footprint.h"
#include "mezzo/framework/runtime/device/context_cuda.h"

namespace mezzo {

struct CutoutJob {
  const uint8_t* picture;  // RGB, as stored
  uint8_t* image;
  AxisFilter down;
  AxisFilter across;
  int height;
  int width;
  Orientation orientation;
};

// What resample(), with_channels() and turning do on the CPU. `jobs` is in GPU memory, and each image has `pixels`.
void cut_out(const CutoutJob* jobs, int64_t count, int64_t pixels, int64_t channels, cudaStream_t stream);

}  // namespace mezzo
