#include "mezzo/tests/support/devices.h"

namespace mezzo {

void OnDevice::SetUp() {
  manual_seed(1);
  if (GetParam().starts_with("cpu")) return;
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  device = Device::cuda();
}

void OnGpu::SetUp() {
  manual_seed(1);
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  device = Device::cuda();
}

}  // namespace mezzo
