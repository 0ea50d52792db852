#pragma once

#include "mezzo/mezzo.h"

namespace mezzo {

// Parameters whose true gradients a test dictates.
class ToyModel : public Module {
 public:
  ToyModel(const std::vector<std::vector<float>>& initial, Device device);

  // The next steps' gradient of one parameter.
  void set_gradient(size_t parameter, const std::vector<float>& values) const;
  // A loss of 1 that sends those gradients back, times the loss scale.
  Tensor loss() const;

  std::vector<Tensor> weights;

 private:
  Tensor forward(const Tensor& x) override { return x; }

  std::vector<Tensor> gradients_;
};

}  // namespace mezzo
