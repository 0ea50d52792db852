#pragma once

#include <numeric>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Each bit pattern of a 16-bit type, inf and NaN among them, as a matrix of 256 by 256.
inline Tensor every_number_of(DType dtype, Device device = Device::cpu()) {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  Tensor matrix = Tensor::empty({256, 256}, dtype, device);
  matrix.write_bytes(bits.data());
  return matrix;
}

}  // namespace mezzo
