#include "mezzo/framework/numerics/report.h"
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/numerics/fp8_losses.h"
#include "mezzo/framework/numerics/gap.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/optimizer.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

constexpr double kSafeHeadroomBits = 2;
constexpr double kSafeFlushedShare = 0.01;
constexpr double kLargeGradientError = 0.9;

struct Sample {
  void take(const Tensor& tensor) {
    histogram = histogram_of(tensor);
    head = tensor.alias({std::min<int64_t>(tensor.numel(), 1 << 20)}).values();
  }

  std::string layer;
  int earlier_calls;  // of that layer
  TensorKind kind;
  DType stored_as;
  Histogram histogram;
  std::vector<float> head;  // empty for a gradient that never came
};

struct Run {
  double loss;
  std::deque<Sample> samples;
  Fp8LossMeter fp8;
};

Run sample_run(Module& model, const BatchLoss& batch_loss, float loss_scale, bool in_fp32) {
  StepModels models = StepModels::of(model, "examining a batch");
  const Trial trial(models, in_fp32);
  Run run{};
  const Scoped<Fp8Watcher*> watching(thread_context().fp8_watcher, &run.fp8);
  std::map<const Module*, int> calls;
  std::vector<Module::HookHandle> hooks;
  Tensor last_output;
  model.visit([&](Module& module) {
    hooks.push_back(module.on_output([&, layer = &module](const Tensor& output) {
      const int call = calls[layer]++;
      // A container that hands on its last layer's output has nothing to add. The FP32 run keeps all, because a
      // layer that only casts hands its input on there.
      const bool repeats = last_output.defined() && &last_output.impl() == &output.impl();
      if ((repeats && !in_fp32) || !is_floating(output.dtype())) return output;
      const std::string name = layer->path().empty() ? "(model)" : layer->path();
      run.samples.emplace_back(name, call, TensorKind::kActivation, output.dtype()).take(output);
      Sample& gradient = run.samples.emplace_back(name, call, TensorKind::kGradient, output.dtype());
      return last_output =
                 record("probe", OverflowCheck::kCarries, output, {output}, [&gradient](Gradients& gradients) {
                   gradient.take(gradients.of_output());
                   gradients.pass_on(0);
                 });
    }));
  });
  const Tensor loss = batch_loss();
  run.loss = loss.item();
  if (requires_grad(loss)) trial.backward(loss, loss_scale);

  for (const auto& [name, parameter] : model.parameters()) {
    // Those of vectors are summed and kept in FP32.
    if (parameter.rank() < 2 || !requires_grad(parameter)) continue;
    const std::string layer = name.substr(0, name.rfind('.'));
    const auto output = std::ranges::find(run.samples, layer, &Sample::layer);
    const DType stored_as = output != run.samples.end() ? output->stored_as : storage_type(model.precision());
    run.samples.emplace_back(name.ends_with(".weight") ? layer : name, 0, TensorKind::kWeightGradient, stored_as)
        .take(grad(parameter));
  }
  return run;
}

// Whatever its own range, a layer can be wrong for what overflowed inside it or before it. A gradient's limit is wider,
// because roundings flip ReLUs. One that is not finite is the scale's doing, and the layer to blame shows by its range.
bool is_far_off(TensorKind kind, double error) {
  return kind == TensorKind::kActivation ? !(error <= kLargeActivationError)
                                         : error > kLargeGradientError && std::isfinite(error);
}

std::string risk_of(const Histogram& histogram) {
  if (!histogram.all_finite()) return "not finite in FP32";
  if (histogram.overflowing > 0) return "overflows";
  if (histogram.headroom_bits() < kSafeHeadroomBits) return "near overflow";
  if (histogram.share(histogram.flushed) > kSafeFlushedShare) return "flushes to zero";
  return "";
}

}  // namespace

std::string_view name_of(TensorKind kind) {
  constexpr std::string_view kNames[] = {"activation", "gradient", "weight gradient"};
  return kNames[static_cast<int>(kind)];
}

std::vector<std::string> NumericsReport::layers_at_risk() const {
  std::vector<std::string> layers;
  for (const TensorNumerics& tensor : tensors) {
    if (!tensor.risk.empty() && std::ranges::count(layers, tensor.layer) == 0) layers.push_back(tensor.layer);
  }
  return layers;
}

NumericsReport measure_numerics(Module& model, const BatchLoss& loss, float loss_scale) {
  const Run own = sample_run(model, loss, loss_scale, false);
  const Run exact = sample_run(model, loss, loss_scale, true);
  NumericsReport report{loss_scale, LossScaleOptions().cap, own.loss, exact.loss, {}, own.fp8.tensors};
  for (const Sample& actual : own.samples) {
    const auto found = std::ranges::find_if(exact.samples, [&](const Sample& other) {
      return std::tie(other.layer, other.earlier_calls, other.kind) ==
             std::tie(actual.layer, actual.earlier_calls, actual.kind);
    });
    if (found == exact.samples.end() || found->head.empty() || found->head.size() != actual.head.size()) continue;
    const Sample& truth = *found;
    // In an FP16 model, what is kept wider is safe. For any other model this tells what FP16 would do.
    const bool exposed = storage_type(model.precision()) != DType::kFloat16 || actual.stored_as == DType::kFloat16;
    const double error = relative_error(actual.head, truth.head);
    std::string risk = exposed ? risk_of(truth.histogram) : "";
    if (risk.empty() && is_far_off(truth.kind, error)) risk = "far from FP32";
    report.tensors.push_back({truth.layer, truth.kind, truth.histogram, error, risk});
    if (!exposed || truth.kind == TensorKind::kActivation) continue;
    const double fitting =
        std::exp2(std::floor(std::log2(loss_scale) + truth.histogram.headroom_bits() - kSafeHeadroomBits));
    report.recommended_loss_scale = static_cast<float>(std::min<double>(report.recommended_loss_scale, fitting));
  }
  std::ranges::stable_sort(report.tensors, {}, &TensorNumerics::kind);
  return report;
}

}  // namespace mezzo
