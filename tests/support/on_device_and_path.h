#pragma once

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {

// A test that runs on each device, eagerly and as a captured step.
class OnDeviceAndPath : public OnDevice {
 protected:
  std::function<void()> as_step(std::function<void()> work) const {
    if (GetParam().ends_with("eager")) return work;
    return CapturedStep(device, std::move(work));
  }

  // From the third run, which on a GPU is a pure replay.
  Tensor result_of(const std::function<Tensor()>& work) const {
    Tensor result;
    const auto step = as_step([&] { result = work().detach().clone(); });
    for (int run = 0; run < 3; ++run) {
      if (result.defined()) result.fill(-12345);
      step();
    }
    return result;
  }

  Tensor half(const std::vector<float>& values, const Shape& shape) const {
    return Tensor::from_values(values, shape, DType::kFloat16, device);
  }
  Tensor filled(const Shape& shape, float value, DType dtype = DType::kFloat32) const {
    return Tensor::full(shape, value, dtype, device);
  }
};

#define MEZZO_PATH_SUITE(Suite)  \
  using Suite = OnDeviceAndPath; \
  MEZZO_RUN_ON(Suite, "cpu_eager", "cpu_replayed", "cuda_eager", "cuda_replayed")

}  // namespace mezzo
