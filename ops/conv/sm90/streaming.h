// What ops ask of the streaming kernel by name, as no other can do it.

#pragma once

#include "mezzo/framework/runtime/execution.h"
#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

bool suits_streaming(Cuda, const ConvTask& task);

inline bool can_stream(const ConvTask& task) {
  bool suits = false;
  if_cuda(task.device, [&](auto cuda) { suits = suits_streaming(cuda, task); });
  return suits && execution().conv_kernels != ConvKernels::kCudnn;
}

// A forward pass through the task's coefficients, then the addend and the ReLU of `after`, as normalize() does them. It
// also raises the overflow flag where the convolution's own result would not have fitted.
Normalized convolve_and_normalize(Cuda, const ConvTask& task, const Normalization& after);

}  // namespace mezzo
