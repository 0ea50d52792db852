// Each file here was written by the first commit with its format version, after two steps of the Student below. It must
// open, whole, in every later one.

#include <numeric>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Formats);

// No two values are alike, so that a wrong layout shows.
Tensor ramp(const Shape& shape) {
  std::vector<float> values(Tensor::empty(shape).numel());
  std::iota(values.begin(), values.end(), 1);
  return Tensor::from_values(values, shape) / static_cast<float>(values.size());
}

// It has a filter, and a parameter of four axes that is none.
class Student : public Module {
 public:
  explicit Student(Device device) {
    conv.weight.copy_from(ramp(conv.weight.shape()));
    to(device, Precision::kFp32);
  }

  void study(Optimizer& optimizer, int steps) {
    for (int i = 0; i < steps; ++i) {
      optimizer.backward(mean((*this)(ramp(table.shape()).to(device()))));
      optimizer.step();
    }
  }

  Tensor table = add_parameter("table", ramp({2, 3, 4, 5}));
  Conv2d& conv = add("conv", Conv2d(5, 2, {1, 2}, {.bias = false}));

 private:
  Tensor forward(const Tensor& x) override { return conv(x * table); }
};

// The third step from the file must be that of a run from the start.
void expect_to_go_on(const Checkpoint& file, Student& resumed, const std::function<Optimizer(Module&)>& make) {
  Student unbroken(resumed.device());
  Optimizer first = make(unbroken);
  unbroken.study(first, 3);
  Optimizer second = make(resumed);
  file.restore(resumed, second);
  resumed.study(second, 1);
  const Checkpoint expected(unbroken, first);
  const Checkpoint found(resumed, second);
  EXPECT_EQ(found.status().steps, 3);
  for (const auto& [name, tensor] : expected.tensors) {
    if (tensor.dtype == "F32") {
      EXPECT_TRUE(is_close(found.get(name), expected.get(name), 1e-5)) << name;
    }
  }
}

TEST_P(Formats, VersionOnePermutedEveryTensorOfFourAxes) {
  const Checkpoint file = Checkpoint::load("tests/framework/version1.safetensors");
  EXPECT_EQ(file.tensors.at("table").shape, (Shape{2, 5, 3, 4}));
  Student model(device);
  expect_to_go_on(file, model, [](Module& student) { return AdamW(student, {.lr = 0.1F}); });
  EXPECT_EQ(Checkpoint(model).tensors.at("table").shape, (Shape{2, 3, 4, 5}));
}

TEST_P(Formats, VersionTwoHasGroupsAveragesAndPromotions) {
  const Checkpoint file = Checkpoint::load("tests/framework/version2.safetensors");
  EXPECT_EQ(file.tensors.at("table").shape, (Shape{2, 3, 4, 5}));
  Student model(device);
  expect_to_go_on(file, model, [](Module& student) {
    return Optimizer(student, {{.of = in_layers(student, {"conv"}), .rule = sgd_rule(0.9F), .lr = 0.1F},
                               {.rule = adamw_rule(), .lr = 0.1F},
                               {.rule = moving_average_rule(0.5F)}});
  });
  const Precision wide = supports(device, Precision::kBf16) ? Precision::kBf16 : Precision::kFp32;
  EXPECT_EQ(model.promotions(), (std::vector<Promotion>{{"conv", "conv2d", wide, 2}}));
}

}  // namespace
}  // namespace mezzo
