#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {
namespace {

void check_labels(std::string_view op, const Tensor& labels, Device device, const Tensor& class_weights) {
  require(labels.dtype() == DType::kInt32 && labels.device() == device,
          "{}: the labels must be int32 on {}, not {} on {}", op, device.name(), name_of(labels.dtype()),
          labels.device().name());
  require(!class_weights.defined() || (class_weights.rank() == 1 && class_weights.dtype() == DType::kFloat32 &&
                                       class_weights.device() == device),
          "{}: the class weights must be an fp32 vector on {}", op, device.name());
}

Tensor against_probabilities(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                             const Tensor& class_weights) {
  const float smoothing = options.label_smoothing;
  Tensor targets = cast(labels, DType::kFloat32);
  if (smoothing > 0) targets = targets * (1 - smoothing) + smoothing / static_cast<float>(logits.size(1));
  if (class_weights.defined()) targets = targets * class_weights;
  // A masked class that is no target would give 0 times -inf.
  const Tensor logarithms = clamp(log_softmax(logits), std::numeric_limits<float>::lowest(), 0);
  return sum(logarithms * targets) * (-1 / static_cast<float>(options.sum ? 1 : std::max<int64_t>(logits.size(0), 1)));
}

}  // namespace

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                     const Tensor& class_weights) {
  const bool is_soft = is_floating(labels.dtype()) && labels.rank() == 2;
  require(
      logits.rank() == 2 && logits.size(1) > 0 && labels.shape() == (is_soft ? logits.shape() : Shape{logits.size(0)}),
      "cross_entropy: logits {} and labels {} must be [batch, classes] and [batch], or both [batch, classes]",
      logits.shape(), labels.shape());
  require(options.label_smoothing >= 0 && options.label_smoothing < 1,
          "cross_entropy: label_smoothing must be at least 0 and below 1, not {}", options.label_smoothing);
  require(!class_weights.defined() || class_weights.shape() == Shape{logits.size(1)},
          "cross_entropy: there must be a weight for each of the {} classes", logits.size(1));
  if (is_soft) return against_probabilities(logits, labels, options, class_weights);

  const OpTypes types = types_for(Op::kCrossEntropy, {logits});
  const Device device = logits.device();
  check_labels("cross_entropy", labels, device, class_weights);
  if (logits.numel() == 0) return record_constant(name_of(Op::kCrossEntropy), {}, types.output, {logits});
  note_host_values(options.label_smoothing, options.ignored_label, options.sum);
  const CrossEntropy problem{cast(logits, types.input), labels, options, class_weights,
                             Tensor::empty({}, DType::kFloat32, device)};
  const Tensor loss = Tensor::empty({}, types.output, device);
  dispatch(device, [&](auto backend) { mean_loss(backend, problem, loss); });
  return record(name_of(Op::kCrossEntropy), Sight::kMakes, loss, {problem.logits}, [problem](Gradients& gradients) {
    const Tensor dx = empty_like(problem.logits);
    dispatch(dx.device(), [&](auto backend) { loss_gradient(backend, problem, gradients.of_output(), dx); });
    gradients.set(0, dx);
  });
}

Tensor counted_share(const Tensor& labels, const CrossEntropyOptions& options, const Tensor& class_weights) {
  check_labels("counted_share", labels, labels.device(), class_weights);
  if (labels.numel() == 0) return Tensor::zeros({}, DType::kFloat32, labels.device());
  note_host_values(options.ignored_label);
  const Tensor weights = Tensor::empty(labels.shape(), DType::kFloat32, labels.device());
  dispatch(labels.device(), [&](auto backend) {
    row_weights(backend, {options, class_weights, class_weights.defined() ? class_weights.numel() : 0}, labels,
                weights);
  });
  return mean(weights);
}

}  // namespace mezzo
