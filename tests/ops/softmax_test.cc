#include <cmath>

#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Softmax);

TEST_P(Softmax, MatchesTheReference) {
  for (const Shape& shape : {Shape{3}, Shape{2, 3, 7}, Shape{3, 301}}) {
    check_op({{random_normal(shape)},
              [](const Tensors& x) { return softmax(x[0]); },
              [](const Arrays& x) { return reference::softmax(x[0]); }},
             device);
  }
}

TEST_P(Softmax, CrossEntropyMatchesTheReference) {
  const std::vector<int32_t> labels = {2, 0, kIgnoredLabel, 1, 2};
  for (const int64_t classes : {3, 10, 301}) {
    for (const float smoothing : {0.0F, 0.1F}) {
      check_op({{random_normal({5, classes}, 2)},
                [&](const Tensors& x) {
                  return cross_entropy(x[0], Tensor::from_labels(labels, x[0].device()), {smoothing});
                },
                [&](const Arrays& x) { return reference::cross_entropy(x[0], labels, smoothing); }},
               device);
    }
  }
}

TEST_P(Softmax, IsForcedToFp32) {
  const PrecisionScope scope(Precision::kFp16);
  const Tensor logits = Tensor::zeros({1, 3}, DType::kFloat16, device);
  EXPECT_EQ(softmax(logits).dtype(), DType::kFloat32);
  EXPECT_EQ(cross_entropy(logits, Tensor::from_labels({0}, device)).dtype(), DType::kFloat32);
}

TEST_P(Softmax, ALabelThatIsNoClassGivesNan) {
  for (const int32_t label : {3, -2}) {
    EXPECT_TRUE(std::isnan(
        cross_entropy(Tensor::zeros({1, 3}, DType::kFloat32, device), Tensor::from_labels({label}, device)).item()));
  }
}

TEST(SoftmaxErrors, NameTheCause) {
  const Tensor logits = Tensor::zeros({2, 3});
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::from_labels({0})); }, {"cross_entropy", "[2, 3]", "[1]"}));
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::zeros({2})); }, {"int32"}));
  EXPECT_TRUE(refuses([&] { cross_entropy(logits, Tensor::from_labels({0, 0}), {kNan}); }, {"label_smoothing"}));
}

}  // namespace

}  // namespace mezzo
