#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/framework/numerics/report.h"

namespace mezzo {

// Holds each tensor that is cast to FP8 against both formats.
class Fp8LossMeter final : public Fp8Watcher {
 public:
  std::vector<Fp8Numerics> tensors;

 private:
  void on_cast(const Site& site, Fp8Tensor which, const Tensor& tensor, const Tensor& inverse_scale) override;
};

}  // namespace mezzo
