#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/loss_task.h"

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

Attributes attributes_of(const CrossEntropyOptions& options) {
  return {{"label_smoothing", options.label_smoothing},
          {"ignored_label", int64_t{options.ignored_label}},
          {"sum", int64_t{options.sum}}};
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

// Many logits are read once, by the backward pass, unless somebody asks for the loss before that.
struct LossTask {
  Tensor compute() const {
    Tensor loss = empty_like(problem->row_weight);
    dispatch(loss.device(), [&](auto backend) { run_cross_entropy(backend, *problem, {loss}); });
    return loss;
  }

  std::shared_ptr<const CrossEntropy> problem;
};

void run_backward(const LogitsGradientTask& task, LossResults results) {
  results.dy = task.dy;
  if (node_of(task.loss)) results.loss = empty_like(task.loss);
  dispatch(task.dy.device(), [&](auto backend) { run_cross_entropy(backend, *task.problem, results); });
  if (results.loss.defined()) materialize_as(task.loss, results.loss);
}

Tensor gradient_of_logits(const LogitsGradientTask& task) {
  const CrossEntropy& problem = *task.problem;
  const Shape shape{problem.rows(), problem.pitch()};
  const bool waits = problem.logits.numel() >= execution().recompute_from;
  const Tensor dx =
      waits ? add_node(make_node(task, shape, problem.logits.dtype(), task.dy.device(), {Laziness::kAnyShape}))
            : task.compute();
  View view = start_of_rows(dx, {problem.rows(), problem.classes});
  view.rest_is_zero = true;
  return tensor_of(view);
}

}  // namespace

Tensor LogitsGradientTask::compute() const {
  require<MachineError>(!is_spent, "cross_entropy: its gradient was read after its cast to FP8");
  const Tensor& logits = problem->logits;
  materialize(logits);
  const Tensor dx = execution().fuse && is_last_handle(logits) ? logits : empty_like(logits);
  run_backward(*this, {.dx = dx});
  return dx.alias({problem->rows(), problem->pitch()});
}

bool LogitsGradientTask::can_cast() const {
  const Tensor& logits = problem->logits;
  bool fits = false;
  if_cuda(logits.device(), [&](auto cuda) { fits = can_cast_in_place(cuda, *problem); });
  return fits && (materialize(logits), is_last_handle(logits));
}

std::pair<Tensor, Tensor> LogitsGradientTask::cast_in_place() const {
  const TensorImpl& logits = problem->logits.impl();
  const Tensor inverse_scale = empty_like(dy);
  run_backward(*this, {.dx = problem->logits, .inverse_scale = inverse_scale});
  is_spent = true;
  return {tensor_on(logits.storage, logits.byte_offset, {problem->rows(), 2 * problem->pitch()}, DType::kUInt8),
          inverse_scale};
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options,
                     const Tensor& class_weights) {
  if (labels.dtype() == DType::kInt64) return cross_entropy(logits, narrowed_ids(labels), options, class_weights);
  if (logits.rank() > 2 && logits.size(-1) > 0) {
    const bool has_classes = labels.shape() == logits.shape() && is_floating(labels.dtype());
    require(has_classes || labels.shape() == Shape(logits.shape().begin(), logits.shape().end() - 1),
            "cross_entropy: logits {} and labels {} must be [..., classes] and [...], or both [..., classes]",
            logits.shape(), labels.shape());
    const Shape rows{-1, logits.size(-1)};
    return cross_entropy(reshape(logits, rows), reshape(labels, has_classes ? rows : Shape{-1}), options,
                         class_weights);
  }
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

  if (is_graph_read())
    return as_node({"cross_entropy", {logits, labels, class_weights}, attributes_of(options)},
                   [&] { return cross_entropy(logits, labels, options, class_weights); });
  const OpTypes types = types_for(Op::kCrossEntropy, {logits});
  const Device device = logits.device();
  check_labels("cross_entropy", labels, device, class_weights);
  if (logits.numel() == 0) return record_constant(name_of(Op::kCrossEntropy), {}, types.output, {logits});
  require(std::max(logits.size(0), logits.size(1)) < int64_t{1} << 30,
          "cross_entropy: logits {} must have under 2^30 rows and classes", logits.shape());
  const Tensor x = cast(logits, types.input);
  const View view = view_of(x);
  const int64_t pitch = pitch_of(view);
  const auto problem = std::make_shared<const CrossEntropy>(
      CrossEntropy{pitch > 0 && pitch < 2 * x.size(1) ? view.base.detach() : x.detach(), x.size(1), labels, options,
                   class_weights, Tensor::empty({}, DType::kFloat32, device), is_unchecked(x)});
  const Tensor loss = add_task(LossTask{problem}, problem->row_weight, {.runs_in_backward = true});
  if (!is_recording(x) || x.numel() < execution().recompute_from || is_shared(labels)) materialize(loss);
  return record(name_of(Op::kCrossEntropy), OverflowCheck::kWatches, loss, {x}, [problem, loss](Gradients& gradients) {
    gradients.set(0, gradient_of_logits({problem, loss, gradients.of_output()}));
  });
}

Tensor counted_share(const Tensor& labels, const CrossEntropyOptions& options, const Tensor& class_weights) {
  if (labels.dtype() == DType::kInt64) return counted_share(narrowed_ids(labels), options, class_weights);
  if (labels.rank() > 1 && !is_floating(labels.dtype()))
    return counted_share(reshape(labels, {labels.numel()}), options, class_weights);
  if (is_graph_read())
    return as_node({"counted_share", {labels, class_weights}, attributes_of(options)},
                   [&] { return counted_share(labels, options, class_weights); });
  check_labels("counted_share", labels, labels.device(), class_weights);
  if (labels.numel() == 0) return Tensor::zeros({}, DType::kFloat32, labels.device());
  const Tensor weights = Tensor::empty(labels.shape(), DType::kFloat32, labels.device());
  dispatch(labels.device(), [&](auto backend) {
    row_weights(backend, {options, class_weights, class_weights.defined() ? class_weights.numel() : 0}, labels,
                weights);
  });
  return mean(weights);
}

}  // namespace mezzo
