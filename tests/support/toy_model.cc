#include "mezzo/tests/support/toy_model.h"

namespace mezzo {

ToyModel::ToyModel(const std::vector<std::vector<float>>& initial, Device device) {
  for (const std::vector<float>& values : initial) {
    weights.push_back(
        add_parameter("w" + std::to_string(weights.size()), Tensor::from_values(values, {std::ssize(values)})));
    gradients_.push_back(Tensor::zeros({std::ssize(values)}, DType::kFloat32, device));
  }
  to(device, Precision::kFp16);
}

void ToyModel::set_gradient(size_t parameter, const std::vector<float>& values) const {
  gradients_[parameter].copy_from(Tensor::from_values(values, gradients_[parameter].shape()));
}

Tensor ToyModel::loss() const {
  return record("toy", Tensor::full({}, 1, DType::kFloat32, device()), weights, [this](Gradients& gradients) {
    for (size_t i = 0; i < weights.size(); ++i) gradients.set(i, gradients_[i] * gradients.of_output());
  });
}

}  // namespace mezzo
