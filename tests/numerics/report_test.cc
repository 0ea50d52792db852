#include <cmath>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Numerics);

TEST_P(Numerics, TheCensusAgreesWithRounding) {
  const std::vector<float> values = {0, 1e-30F, 0x1p-25F, -0x1.01p-25F, 0x1p-15F, 0x1.FFCp-15F, -1.5F,
                                     1, 65519,  65520,    -1e30F,       kInf,     kNan};
  const Histogram histogram = histogram_of(Tensor::from_values(values, {13}, DType::kFloat32, device));
  EXPECT_EQ((Shape{histogram.zeros, histogram.flushed, histogram.subnormal, histogram.overflowing, histogram.infinities,
                   histogram.nans}),
            (Shape{1, 2, 2, 2, 1, 1}));
  EXPECT_EQ((Shape{histogram.exponents.front(), histogram.exponents[-Histogram::kLowestExponent],
                   histogram.exponents.back()}),
            (Shape{1, 2, 1}));
  EXPECT_EQ(histogram.largest, 1e30F);
  EXPECT_EQ(histogram.share(histogram.flushed), 2.0 / 12);
  EXPECT_EQ(histogram_of(Tensor::full({100'001}, 65504.0F / 8, DType::kFloat16, device)).headroom_bits(), 3);
}

// y = 2^gain * x through two layers, with x = 1 and a loss of y, so that every value is a known power of 2.
class Chain {
 public:
  Chain(Device device, int gain) : model(Linear(1, 1, {.bias = false}), Linear(1, 1, {.bias = false})) {
    model.to(device);
    model.parameters()[0].tensor.fill(std::ldexp(1.0F, gain));
    model.parameters()[1].tensor.fill(0x1p-14F);
  }

  Sequential model;
  BatchLoss loss = [this] { return sum(model(Tensor::full({1}, 1, DType::kFloat32, model.device()))); };
};

TEST_P(Numerics, RecommendsAScaleAndNamesTheLayersAtRisk) {
  Chain chain(device, 4);
  const NumericsReport healthy = measure_numerics(chain.model, chain.loss, 1);
  EXPECT_EQ(healthy.tensors.size(), 6);
  EXPECT_EQ(healthy.layers_at_risk(), std::vector<std::string>());
  EXPECT_EQ(healthy.recommended_loss_scale, 512);  // the largest gradient is 16
  EXPECT_EQ(healthy.loss, healthy.fp32_loss);
  EXPECT_EQ(measure_numerics(chain.model, chain.loss, 512).layers_at_risk(), std::vector<std::string>());

  const NumericsReport high = measure_numerics(chain.model, chain.loss, 8192);
  EXPECT_EQ(high.recommended_loss_scale, 512);
  EXPECT_EQ(std::pair(high.tensors.back().layer, high.tensors.back().risk),
            (std::pair<std::string, std::string>("1", "overflows")));

  const NumericsReport low = measure_numerics(chain.model, chain.loss, 0x1p-12F);
  const TensorNumerics& lost = low.tensors[2];
  EXPECT_EQ(std::tuple(lost.layer, lost.kind, lost.risk, lost.error),
            std::tuple("0", TensorKind::kGradient, "flushes to zero", 1));
  chain.model.layer("0").set_precision(Precision::kFp32);
  // Its gradient still comes through the next layer's FP16.
  EXPECT_EQ(measure_numerics(chain.model, chain.loss, 0x1p-12F).tensors[2].risk, "far from FP32");
  chain.model.layer("1").set_precision(Precision::kFp32);
  EXPECT_EQ(measure_numerics(chain.model, chain.loss, 0x1p-12F).layers_at_risk(), std::vector<std::string>());
}

TEST_P(Numerics, EachHelperOfTheKitCanFail) {
  Chain chain(device, 4);
  EXPECT_TRUE(matches_fp32(chain.model, chain.loss, {.loss_scale = 1}));
  EXPECT_FALSE(matches_fp32(chain.model, chain.loss, {.loss_scale = 0x1p-12F}));
  EXPECT_FALSE(matches_fp32(chain.model, chain.loss, {.loss_scale = 0x1p20F}));

  EXPECT_TRUE(gradients_are_right(chain.model, chain.loss));
  for (const float factor : {0.0F, 1.2F, kNan}) {
    EXPECT_FALSE(gradients_are_right(chain.model, [&] {
      const Tensor loss = chain.loss();
      return record("wrong", loss, {loss},
                    [&](Gradients& gradients) { gradients.set(0, gradients.of_output() * factor); });
    }));
  }

  Sgd sgd(chain.model, {.loss_scale = LossScaleOptions::none()});
  const auto step = [&] {
    sgd.backward(chain.loss());
    sgd.step();
  };
  EXPECT_FALSE(skips_cleanly(chain.model, sgd, step));
  EXPECT_FALSE(skips_cleanly(chain.model, sgd, [&] {
    chain.model.parameters()[0].tensor.fill(kNan);
    step();
  }));
  EXPECT_FALSE(all_finite(chain.model));
}

}  // namespace

}  // namespace mezzo
