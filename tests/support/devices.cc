#include "mezzo/tests/support/devices.h"

namespace mezzo {

void OnDevice::SetUp() {
  manual_seed(1);
  if (GetParam().starts_with("cpu")) return;
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  device = Device::cuda();
}

void OnDeviceWithFp8::SetUp() {
  OnDevice::SetUp();
  if (!supports(device, Precision::kFp8)) GTEST_SKIP() << "this GPU has no FP8";
}

void OnGpu::SetUp() {
  manual_seed(1);
  if (!why_no_gpu().empty()) GTEST_SKIP() << why_no_gpu();
  device = Device::cuda();
}

bool supports(Device device, Precision precision) {
  return !device.is_cuda() || precision == Precision::kFp16 || precision == Precision::kFp32 ||
         describe_gpu(device).has_tensor_cores(precision == Precision::kFp8 ? Math::kFp8 : Math::kBf16);
}

std::vector<Precision> supported(Device device, std::vector<Precision> precisions) {
  std::erase_if(precisions, [&](Precision precision) { return !supports(device, precision); });
  return precisions;
}

}  // namespace mezzo
