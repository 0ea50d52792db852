#pragma once

#include <gtest/gtest.h>

#include "mezzo/mezzo.h"

namespace mezzo {

// A test that runs once on the CPU and once on the GPU, where it is skipped if there is none.
class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  Device device;
};

// Likewise, and skipped on a GPU that has no FP8.
class OnDeviceWithFp8 : public OnDevice {
 protected:
  void SetUp() override;
};

// A test of the GPU alone.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override;

  Device device;
};

#define MEZZO_RUN_ON(Suite, ...) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), [](const auto& test) { return test.param; })

#define MEZZO_DEVICE_SUITE(Suite) \
  using Suite = OnDevice;         \
  MEZZO_RUN_ON(Suite, "cpu", "cuda")

inline constexpr Precision kPrecisions[] = {Precision::kFp32, Precision::kTf32, Precision::kFp16, Precision::kBf16};

// Compute capability 7.5 has neither BF16 nor TF32, and FP8 needs 8.9.
bool supports(Device device, Precision precision);
std::vector<Precision> supported(Device device,
                                 std::vector<Precision> precisions = {std::begin(kPrecisions), std::end(kPrecisions)});

#define MEZZO_NEEDS_BF16(device) \
  if (!supports(device, Precision::kBf16)) GTEST_SKIP() << "this GPU has no BF16"

}  // namespace mezzo
