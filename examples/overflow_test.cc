// A user's regression test of their own model. It needs no GPU.

#include <mezzo/testing.h>

using namespace mezzo;

namespace {

class Classifier : public Module {
 private:
  Tensor forward(const Tensor& x) override { return head_(global_avg_pool(silu(norm_(conv_(x))))); }

  Conv2d& conv_ = add("conv", Conv2d(3, 8, 3, {.bias = false}));
  BatchNorm& norm_ = add("norm", BatchNorm(8));
  Linear& head_ = add("head", Linear(8, 4));
};

class ClassifierTest : public testing::Test {
 protected:
  ClassifierTest() { model.to(Device::best(), Precision::kFp16); }

  Classifier model;
  Tensor images = random_normal({4, 6, 6, 3}).to(Device::best());
  Tensor labels = Tensor::from_labels({0, 1, 2, 3}, Device::best());
  BatchLoss loss = [this] { return cross_entropy(model(images), labels); };
};

TEST_F(ClassifierTest, SurvivesAnOverflowAtStepThree) {
  AdamW optimizer(model, {.loss_scale = LossScaleOptions{.initial = 1024}});
  FaultInjector faults(model, {{.layer = "conv", .first_step = 3}});
  const auto step = [&] {
    optimizer.backward(loss());
    optimizer.step();
  };
  for (int number = 1; number <= 5; ++number) {
    faults.set_step(number);
    EXPECT_TRUE(number == 3 ? skips_cleanly(model, optimizer, step) : !skips_step(optimizer, step));
  }
  EXPECT_TRUE(all_finite(model));
}

TEST_F(ClassifierTest, IsSoundInFp16) {
  EXPECT_TRUE(all_finite(model, loss, 1024));
  EXPECT_TRUE(matches_fp32(model, loss));
  EXPECT_TRUE(gradients_are_right(model, loss));
}

}  // namespace
