#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Autograd);

TEST_P(Autograd, AddsTheGradientsOfEveryUse) {
  const Tensor x = require_grad(Tensor::from_values({1, 2}, {2}, DType::kFloat32, device));
  const Tensor y = x * 3;
  const Tensor joined = y + y;
  backward(sum(joined * y + joined + x));
  EXPECT_TRUE(has_values(grad(x), {43, 79}));  // 36 x + 7
}

TEST_P(Autograd, ALeafAccumulatesInFp32) {
  const Tensor x = require_grad(Tensor::zeros({1}, DType::kFloat16, device));
  for (const float factor : {2048.0F, 1.0F}) backward(sum(x * factor));
  EXPECT_TRUE(has_values(grad(x), {2049}));
}

TEST_P(Autograd, FreesTheTape) {
  const Tensor x = require_grad(Tensor::full({64}, 1, DType::kFloat32, device));
  relu(x).values();  // a thread's first op makes its overflow flag
  const int64_t before = memory_use(device).current;
  relu(sigmoid(x));
  EXPECT_EQ(memory_use(device).current, before);
  const Tensor loss = sum(softmax(relu(x)));
  backward(loss);
  EXPECT_EQ(memory_use(device).current, before + loss.bytes() + grad(x).bytes());
  EXPECT_TRUE(refuses([&] { backward(loss); }, {"used up"}));
}

TEST(AutogradTape, ALongOneDoesNotOverflowTheStack) {
  Tensor y = require_grad(Tensor::zeros({1}));
  for (int i = 0; i < 30'000; ++i) y = y + 1;
  EXPECT_EQ(y.item(), 30'000);
}

TEST(AutogradTape, NoGradRecordsNothing) {
  const Tensor x = require_grad(Tensor::zeros({1}));
  const NoGrad no_grad;
  EXPECT_TRUE(refuses([&] { backward(x * 2); }, {"NoGrad"}));
}

TEST(PrecisionTable, DecidesEachOpsTypes) {
  const Tensor wide = Tensor::zeros({2, 2});
  const Tensor half = wide.to(DType::kFloat16);
  EXPECT_EQ(matmul(wide, wide).dtype(), DType::kFloat32);
  const PrecisionScope scope(Precision::kBf16);
  EXPECT_EQ(matmul(wide, half).dtype(), DType::kBFloat16);
  EXPECT_EQ((half + half).dtype(), DType::kFloat16);
  EXPECT_EQ((half + wide).dtype(), DType::kFloat32);
  EXPECT_EQ(sum(half).dtype(), DType::kFloat32);
  EXPECT_EQ(exp(half).dtype(), DType::kFloat32);
}

}  // namespace

}  // namespace mezzo
