#pragma once

#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

// An Accumulation's addend, for a kernel.
struct DeviceAddend {
  DeviceAddend() = default;
  explicit DeviceAddend(const Accumulation& of)
      : values(of.addend), places(data_or_null<int32_t>(of.places)), width(places != nullptr ? of.addend.size(1) : 0) {}

  // Where the values for that element of the total lie, or -1 if it gets none.
  __device__ __forceinline__ int64_t source_of(int64_t offset) const {
    if (places == nullptr) return offset;
    const int64_t row = offset / width;
    const int32_t place = places[row];
    return place < 0 ? -1 : offset + (place - row) * width;
  }

  DeviceElements values;
  const int32_t* places = nullptr;
  int64_t width = 0;
};

}  // namespace mezzo
