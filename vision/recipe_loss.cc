#include <algorithm>

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

Tensor loss_of_label_sets(const Tensor& logits, const Tensor& given, float smoothing, const Tensor& weights) {
  const Tensor targets = smoothing > 0 ? given * (1 - smoothing) + smoothing / 2 : given;
  if (!weights.defined()) return binary_cross_entropy_with_logits(logits, targets);
  // The loss of a member is softplus(-x), and that of any other image x more.
  const Tensor x = cast(logits, DType::kFloat32);
  const Tensor of_member = (abs(x) - x) * 0.5F + log(exp(-abs(x)) + 1);
  return mean((of_member + x * (1 - targets)) * (given * (weights - 1) + 1));
}

}  // namespace

LossFunction make_loss(const config::Run& run, const Module& model, const Tensor& class_weights) {
  return [=, &model, smoothing = run.label_smoothing(), several = run.multi_label()](const Tensor& logits,
                                                                                     const Tensor& labels) {
    if (!model.is_training())
      return several ? binary_cross_entropy_with_logits(logits, labels) : cross_entropy(logits, labels);
    return several ? loss_of_label_sets(logits, labels, smoothing, class_weights)
                   : cross_entropy(logits, labels, {.label_smoothing = smoothing});
  };
}

// A class's members together weigh as much as all other images.
Tensor class_weights_of(const config::Run& run, const Dataset& data, Device device) {
  if (run.class_weights() != config::Run::balanced || !run.multi_label()) return {};
  std::vector<float> counts(data.classes.size());
  for (int64_t i = 0; i < data.train.size(); ++i) {
    for (const int32_t label : data.train.classes_of(i)) ++counts[label];
  }
  const auto images = static_cast<float>(data.train.size());
  for (float& count : counts) count = count == 0 ? 1 : std::max(images - count, 1.0F) / count;
  return Tensor::from_values(counts, {std::ssize(counts)}, DType::kFloat32, device);
}

}  // namespace mezzo
