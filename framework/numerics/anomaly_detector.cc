#include "mezzo/framework/numerics/anomaly_detector.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/overflow_check.h"

namespace mezzo {
namespace {

// The first element that FP16 does not hold, as a share of all.
double place_of_first_bad(const Tensor& tensor) {
  const std::vector<float> values = tensor.values();
  const auto bad = std::ranges::find_if(values, [](float value) { return !(std::abs(value) <= kLargestFp16); });
  return (static_cast<double>(bad - values.begin()) + 0.5) / static_cast<double>(values.size());
}

// A buffer can overflow though every op's result is finite.
std::optional<Blame> find_bad_buffer(const ModelState& model) {
  for (const Slot& slot : model.buffers) {
    const Histogram histogram = histogram_of(slot.tensor);
    if (histogram.nans > 0 || histogram.infinities > histogram_of(slot.part_of(model.committed)).infinities)
      return blame_state(Cause::kArithmetic, slot.name, histogram);
  }
  return std::nullopt;
}

// The optimizer squares true gradients in FP32.
std::optional<Blame> find_huge_gradient(const StepModels& models, float loss_scale) {
  for (const Slot& slot : models.trained_parameters()) {
    const Histogram histogram = histogram_of(grad(slot.tensor));
    if (histogram.all_finite() && histogram.largest / loss_scale < 0x1p58F) continue;
    Blame blame = blame_state(Cause::kArithmetic, slot.name, histogram);
    blame.model = models.name_of(slot.tensor.impl().node->model);
    blame.pass = Pass::kBackward;
    return blame;
  }
  return std::nullopt;
}

}  // namespace

Blame blame_state(Cause cause, const std::string& name, const Histogram& histogram) {
  const size_t dot = name.rfind('.');
  return {cause, dot == std::string::npos ? "" : name.substr(0, dot), name.substr(dot + 1), Pass::kForward,
          histogram.nans > 0};
}

AnomalyDetector::AnomalyDetector(StepModels& models, const BatchLoss& batch_loss, float loss_scale, bool in_fp32)
    : models_(models) {
  const Trial trial(models, in_fp32);
  const Scoped<const Trial*> running(trial_, &trial);
  const Scoped<Observer*> observing(thread_context().observer, this);
  const Tensor result = batch_loss();
  loss = result.numel() == 1 ? result.item() : 0;
  if (!blame && !std::isfinite(loss)) blame = bad_input_;
  if (blame && blame->cause == Cause::kOverflow && blame->magnitude > 0 && site == nullptr) site = site_of_bad_input_;
  for (const auto& model : models.all) {
    if (blame) break;
    blame = find_bad_buffer(*model);
    if (blame) blame->model = models.name_of(model.get());
  }
  // A reference run goes on, as the place that it is asked about may lie further on.
  if ((!blame || in_fp32) && requires_grad(result)) trial.backward(result, loss_scale);
  if (!blame) blame = find_huge_gradient(models, loss_scale);
}

void AnomalyDetector::on_forward(std::string_view op, const std::vector<Tensor>& inputs, const Tensor& output) {
  const Histogram histogram = histogram_of(output);
  const bool was_raised = std::exchange(was_raised_, trial_->has_overflowed());
  const bool overflows =
      was_raised_ != was_raised || histogram.nans > 0 || (!histogram.all_finite() && is_unchecked(output));
  const Place here = note(current_layer(), op, Pass::kForward, {histogram.largest, overflows});
  if (blame || (!overflows && histogram.all_finite())) return;

  const bool converts = op == "cast" || op == "pad";
  for (const Tensor& input : inputs) {
    if (!input.defined() || histogram_of(input).all_finite()) continue;
    // No op made this. A parameter's copy can overflow; anything else came from outside.
    blame = overflows ? blame_parameter(input) : std::nullopt;
    if (!blame) suspect_input(here, input, 0);
    if (!blame && overflows) blame = bad_input_;
    return;
  }
  const float given = converts ? histogram_of(inputs[0]).largest : 0;
  if (converts || (op == name_of(Op::kEmbedding) && histogram.nans == 0)) blame = blame_parameter(inputs[0]);
  if (blame) return;
  // Cross-entropy and embedding give NaN for a label or an id that is out of range.
  const bool is_out_of_range =
      (op == name_of(Op::kCrossEntropy) || op == name_of(Op::kEmbedding)) && histogram.nans > 0;
  if (is_out_of_range || (converts && !is_learned(inputs[0]))) {
    if (is_out_of_range) bad_input_.reset();
    Site* own = thread_context().site;
    const bool is_first = !bad_input_;
    suspect_input(here, output, given);
    if (is_first && own != nullptr && own->op == op && op == "cast") {
      site_of_bad_input_ = own;
      bad_input_ = {.layer = here.layer,
                    .op = here.op,
                    .magnitude = given,
                    .site_op = own->op,
                    .model = models_.name_of(thread_context().model)};
    }
    if (overflows) blame = bad_input_;
  } else if (overflows) {
    Site* chooser = thread_context().site;
    accuse({Cause::kOverflow, here.layer, here.op, Pass::kForward, histogram.nans > 0, given}, here, chooser,
           chooser != nullptr ? chooser->input : output.dtype(), thread_context().model);
  }
}

void AnomalyDetector::on_gradient(const Node& node, const Tensor& gradient, bool computed) {
  const Histogram histogram = histogram_of(gradient);
  const Place here = note(node.layer, computed ? node.op : "gradient reaching " + node.op, Pass::kBackward,
                          {histogram.largest, !histogram.all_finite()});
  if (blame || histogram.all_finite()) return;
  // A mask's -inf times a gradient of 0 is NaN.
  if (bad_input_ && histogram.nans > 0 && node.op != kInjectOp) {
    blame = bad_input_;
  } else {
    accuse({Cause::kOverflow, here.layer, here.op, Pass::kBackward, histogram.nans > 0}, here, node.site,
           gradient.dtype(), node.model);
  }
}

Place AnomalyDetector::note(const std::string& layer, std::string_view op, Pass pass, Reading amax) {
  Place here{layer, std::string(op), pass, 0};
  here.earlier = repeats_[here]++;
  seen[here] = amax;
  return here;
}

// A layer may run one op in several types, so its site does not tell later which this was.
void AnomalyDetector::accuse(Blame found, const Place& where, Site* chooser, DType chosen, const ModelState* model) {
  found.model = models_.name_of(model);
  if (found.op == kInjectOp) found.cause = Cause::kInjected;
  site = chosen == DType::kFloat16 ? chooser : nullptr;
  if (chooser != nullptr && chooser->layer == found.layer) found.site_op = chooser->op;
  blame = std::move(found);
  place = where;
}

void AnomalyDetector::suspect_input(const Place& where, const Tensor& tensor, float magnitude) {
  const bool nan = histogram_of(tensor).nans > 0;
  // A NaN is no mask.
  if (bad_input_ && (bad_input_->nan || !nan)) return;
  bad_input_ = Blame{Cause::kBadInput, where.layer, where.op, Pass::kForward, nan, magnitude};
  if (tensor.rank() > 0) bad_input_->place_in_batch = place_of_first_bad(tensor);
}

std::optional<Blame> AnomalyDetector::blame_parameter(const Tensor& input) const {
  const TensorImpl& given = input.impl();
  for (const auto& model : models_.all) {
    for (const Slot& slot : model->parameters) {
      const auto is_in = [&](const Tensor& kept) { return kept.defined() && given.storage == kept.impl().storage; };
      if (!is_in(slot.tensor) && !is_in(slot.low) && given.node != slot.tensor.impl().node) continue;
      Blame found = blame_state(Cause::kBadWeights, slot.name, {});
      found.magnitude = histogram_of(without_fetching(slot.tensor)).largest;
      found.model = models_.name_of(model.get());
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace mezzo
