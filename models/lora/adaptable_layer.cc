#include "mezzo/models/lora/adaptable_layer.h"

#include <cmath>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/dropout/dropout.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

class AdaptableLayer::Factor : public Module {
 public:
  explicit Factor(const Tensor& initial) : weight(add_parameter("weight", initial)) {}

  Tensor weight;

 private:
  Tensor forward(const Tensor& x) override { return linear(x, weight); }
};

void AdaptableLayer::set_matrix(Tensor matrix, bool is_transposed) {
  matrix_ = std::move(matrix);
  is_transposed_ = is_transposed;
}

// As in PEFT, the second factor starts as zeros, so the model computes what it did.
void AdaptableLayer::add_adapter(const LoraOptions& options) {
  const int64_t in = matrix_.size(is_transposed_ ? 0 : 1);
  const float bound = 1 / std::sqrt(static_cast<float>(in));
  down_ = &add("lora_A", Factor(random_uniform({options.rank, in}, -bound, bound)));
  up_ = &add("lora_B", Factor(Tensor::zeros({matrix_.numel() / in, options.rank})));
  options_ = {options.rank, options.alpha, options.dropout};
}

// The scale goes on the narrow tensor.
Tensor AdaptableLayer::adapted(const Tensor& x, const Tensor& result) const {
  if (!has_adapter()) return result;
  const Tensor narrow = (*down_)(is_training() && options_.dropout > 0 ? dropout(x, options_.dropout) : x);
  return result + (*up_)(scale() == 1 ? narrow : narrow * scale());
}

Tensor AdaptableLayer::merged_matrix() const {
  const OpInterior no_op;
  const auto on_host = [](const Tensor& x) { return moved(without_fetching(x), Device::cpu()).detach(); };
  const Tensor change = matmul(on_host(up_->weight) * scale(), on_host(down_->weight));
  return on_host(matrix_) + (is_transposed_ ? transpose(change, 0, 1) : change);
}

std::vector<const AdaptableLayer*> adapted_layers(const Module& model) {
  std::vector<const AdaptableLayer*> layers;
  model.visit([&](const Module& module) {
    const auto* layer = dynamic_cast<const AdaptableLayer*>(&module);
    if (layer != nullptr && layer->has_adapter()) layers.push_back(layer);
  });
  return layers;
}

}  // namespace mezzo
