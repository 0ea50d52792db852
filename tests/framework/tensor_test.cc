

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(TensorBasics);

TEST_P(TensorBasics, KeepsValuesAcrossTypesAndDevices) {
  const std::vector<float> values = {0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89};
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt32, DType::kUInt8}) {
    const Tensor tensor = Tensor::from_values(values, {11}, dtype, device);
    EXPECT_EQ(tensor.bytes(), 11 * size_of(dtype));
    EXPECT_TRUE(has_values(tensor.to(Device::cpu()).to(device), values));
  }
}

TEST_P(TensorBasics, AViewSharesMemoryAndACloneDoesNot) {
  const Tensor whole = Tensor::zeros({6}, DType::kFloat32, device);
  const Tensor copy = whole.clone();
  whole.view({2}, 4).fill(7);
  EXPECT_TRUE(has_values(whole, {0, 0, 0, 0, 7, 7}));
  EXPECT_TRUE(has_values(copy, {0, 0, 0, 0, 0, 0}));
}

TEST_P(TensorBasics, CountsItsMemory) {
  const int64_t before = memory_use(device).current;
  reset_peak_memory(device);
  Tensor::empty({1000}, DType::kFloat16, device);
  EXPECT_EQ(memory_use(device).current, before);
  EXPECT_EQ(memory_use(device).peak, before + 2000);
}

TEST_P(TensorBasics, SurvivesRunningOutOfMemory) {
  EXPECT_TRUE(refuses<OutOfMemory>([&] { Tensor::empty({int64_t{1} << 46}, DType::kFloat32, device); },
                                   {"out of memory", device.name()}));
  EXPECT_TRUE(has_values(Tensor::full({1}, 3, DType::kFloat32, device), {3}));
}

TEST(TensorErrors, NameTheCause) {
  EXPECT_TRUE(refuses([] { Tensor::empty({2, -1}); }, {"[2, -1]"}));
  EXPECT_TRUE(refuses([] { Tensor::empty({int64_t{1} << 40, int64_t{1} << 40}); }, {"too large"}));
  EXPECT_TRUE(refuses([] { Tensor::from_values({1}, {2}); }, {"1 values", "[2]"}));
  EXPECT_TRUE(refuses([] { Tensor::zeros({4}).view({4}, 4); }, {"does not fit"}));
  EXPECT_TRUE(refuses([] { Tensor().shape(); }, {"undefined"}));
  EXPECT_TRUE(refuses([] { Device::parse("cuda:x"); }, {"cuda:x"}));
}

TEST(Random, FollowsItsSeedAndDistribution) {
  manual_seed(4);
  const Tensor first = random_normal({100'000}, 2);
  EXPECT_NE(first.values(), random_normal({100'000}, 2).values());
  manual_seed(4);
  EXPECT_EQ(first.values(), random_normal({100'000}, 2).values());
  EXPECT_NEAR(mean(first).item(), 0, 0.03);
  EXPECT_NEAR(mean(first * first).item(), 4, 0.06);
}

}  // namespace

}  // namespace mezzo
