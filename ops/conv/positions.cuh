#pragma once

#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

// Numbers the pixels with one blank after each row and one blank row after each image. A neighbour is then always at
// the same distance, and one outside the image is a blank. 1x1 filters need no blanks.
struct Positions {
  explicit Positions(const ConvGeometry& geometry)
      : blanks(static_cast<int>(geometry.rows.padding)),
        height(static_cast<int>(geometry.rows.length)),
        width(static_cast<int>(geometry.columns.length)),
        pitch(width + blanks),
        count(static_cast<int>(geometry.batch) * (height + blanks) * pitch),
        halo(blanks * (pitch + 1)),
        by_pitch(pitch),
        by_height(height + blanks) {}

  // -1 for a blank.
  __device__ __forceinline__ int pixel_at(int position) const {
    if (static_cast<unsigned>(position) >= static_cast<unsigned>(count)) return -1;
    if (blanks == 0) return position;
    const int w = by_pitch.split(position);
    const int h = by_height.split(position);
    return w < width && h < height ? (position * height + h) * width + w : -1;
  }

  int blanks;
  int height;
  int width;
  int pitch;
  int count;
  int halo;  // how far a filter reaches each way
  Divisor by_pitch;
  Divisor by_height;
};

}  // namespace mezzo
