#include <algorithm>

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

// With one class to an image, the weights' mean over the images is 1. With several, a class's members together weigh
// as much as all other images.
Tensor balancing_weights(const Dataset& data, Device device) {
  std::vector<float> counts(data.classes.size());
  for (int64_t i = 0; i < data.train.size(); ++i) {
    for (const int32_t label : data.train.classes_of(i)) ++counts[label];
  }
  const auto images = static_cast<float>(data.train.size());
  const auto present = static_cast<float>(std::ssize(counts) - std::ranges::count(counts, 0));
  for (float& count : counts)
    count = count == 0                    ? 1
            : data.train.is_multi_label() ? std::max(images - count, 1.0F) / count
                                          : images / present / count;
  return Tensor::from_values(counts, {std::ssize(counts)}, DType::kFloat32, device);
}

Tensor loss_of_label_sets(const Tensor& logits, const Tensor& given, float smoothing, const Tensor& weights) {
  const Tensor targets = smoothing > 0 ? given * (1 - smoothing) + smoothing / 2 : given;
  if (!weights.defined()) return binary_cross_entropy_with_logits(logits, targets);
  // The loss of a member is softplus(-x), and that of any other image x more.
  const Tensor x = cast(logits, DType::kFloat32);
  const Tensor of_member = (abs(x) - x) * 0.5F + log(exp(-abs(x)) + 1);
  return mean((of_member + x * (1 - targets)) * (given * (weights - 1) + 1));
}

}  // namespace

LossFunction make_loss(const config::Run& run, const Tensor& class_weights, const Module* model) {
  return
      [=, smoothing = run.label_smoothing(), several = run.multi_label()](const Tensor& logits, const Tensor& labels) {
        const Tensor weights = model != nullptr && model->is_training() ? class_weights : Tensor();
        return several ? loss_of_label_sets(logits, labels, smoothing, weights)
                       : cross_entropy(logits, labels, {.label_smoothing = smoothing}, weights);
      };
}

Tensor class_weights_of(const config::Run& run, const Dataset& data, Device device) {
  return run.class_weights() == config::Run::balanced ? balancing_weights(data, device) : Tensor();
}

}  // namespace mezzo
