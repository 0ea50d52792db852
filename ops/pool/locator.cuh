#pragma once

#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {

struct Place {
  int image;
  int row;
  int column;
  int channel;
};

// Finds the place of a thread's pack in a batch of images.
class Locator {
 public:
  Locator(const Shape& images, int pack_size)
      : channels(static_cast<int>(images[3])),
        count(static_cast<int>(images[0] * images[1] * images[2] * (channels / pack_size))),
        pack_size_(pack_size),
        packs_(channels / pack_size),
        width_(images[2]),
        height_(images[1]) {}

  __device__ Place of(int pack) const {
    const int channel = packs_.split(pack) * pack_size_;
    const int column = width_.split(pack);
    const int row = height_.split(pack);
    return {pack, row, column, channel};
  }

  int channels;
  int count;

 private:
  int pack_size_;
  Divisor packs_;
  Divisor width_;
  Divisor height_;
};

}  // namespace mezzo
