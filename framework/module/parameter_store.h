#pragma once

#include <vector>

#include "mezzo/framework/module/module.h"

namespace mezzo {

// A model's state in a few flat tensors, so that one kernel can scan or update all of it. Each parameter and buffer
// is a slice; the padding between slices is zero and stays zero.
struct ParameterStore {
  // Copies the tensors in, and points every handle to them at its slice.
  ParameterStore(const std::vector<NamedTensor>& parameters, const std::vector<NamedTensor>& buffers, Device device,
                 DType low_type);

  Tensor masters;
  Tensor low_copies;  // undefined when the model runs in FP32
  Tensor gradients;   // FP32, still multiplied by the loss scale
  Tensor statistics;  // as of the last good step; evaluation reads these
  Tensor staged_statistics;
  bool abandoned = false;  // the model has moved to another store
};

// The part of `flat` that lies where `entry` lies in `layout`.
inline Tensor slice_like(const Tensor& entry, const Tensor& layout, const Tensor& flat) {
  return flat.view(entry.shape(), entry.data<float>() - layout.data<float>());
}

}  // namespace mezzo
