#pragma once

#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/numerics/histogram.h"

namespace mezzo {

enum class TensorKind : uint8_t { kActivation, kGradient, kWeightGradient };
std::string_view name_of(TensorKind kind);

struct TensorNumerics {
  std::string layer;
  TensorKind kind = TensorKind::kActivation;
  // Of the FP32 run, which still has the values that FP16 would lose. Gradients are multiplied by the loss scale.
  Histogram histogram;
  // The model's own result against the FP32 one, as a relative L2 norm over the first 2^20 elements.
  double error = 0;
  // Why FP16 is a danger here; empty if it is none.
  std::string risk;
};

// As shares of the values that are not 0, among the first 2^20.
struct Fp8Losses {
  double clipped = 0;
  double flushed = 0;
};

// One tensor of a site that runs in FP8.
struct Fp8Numerics {
  std::string layer;
  std::string op;
  std::string tensor;  // "input", "weight" or "gradient"
  std::string format;  // that it is cast to: "e4m3" or "e5m2"
  float scale = 1;
  Fp8Losses e4m3;
  Fp8Losses e5m2;
};

struct NumericsReport {
  float loss_scale = 1;
  // The largest power of 2 that leaves every gradient two bits of headroom.
  float recommended_loss_scale = 1;
  double loss = 0;
  double fp32_loss = 0;
  std::vector<TensorNumerics> tensors;
  std::vector<Fp8Numerics> fp8;

  std::vector<std::string> layers_at_risk() const;
};

// Runs the batch in the model's precision and in FP32, and changes nothing.
NumericsReport measure_numerics(Module& model, const BatchLoss& loss, float loss_scale = 1);

}  // namespace mezzo
