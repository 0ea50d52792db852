#pragma once

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// An Accumulation's addend, for a kernel.
struct DeviceAddend {
  DeviceAddend() = default;
  explicit DeviceAddend(const Accumulation& of)
      : values(of.addend),
        places(data_or_null<int32_t>(of.places)),
        width(places != nullptr ? static_cast<int>(of.addend.size(1)) : 1),
        by_width(width) {}

  // Where the values for that element of the total lie, or -1 if it gets none.
  __device__ __forceinline__ int64_t source_of(int64_t offset) const {
    if (places == nullptr) return offset;
    int row = static_cast<int>(offset);
    const int column = by_width.split(row);
    const int32_t place = places[row];
    return place < 0 ? -1 : place * width + column;
  }

  DeviceElements values;
  const int32_t* places = nullptr;
  int width = 1;
  Divisor by_width = Divisor();
};

}  // namespace mezzo
