#include "mezzo/framework/numerics/report.h"
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/optimizer.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

constexpr double kSafeHeadroomBits = 2;
constexpr double kSafeFlushedShare = 0.01;

struct Sample {
  void take(const Tensor& tensor) {
    census = take_census(tensor);
    head = tensor.view({std::min<int64_t>(tensor.numel(), 1 << 20)}).values();
  }

  std::string layer;
  TensorKind kind;
  DType stored_as;
  Census census;
  std::vector<float> head;  // empty for a gradient that never came
};

struct Run {
  double loss;
  std::deque<Sample> samples;
};

Run sample_run(Module& model, const BatchLoss& batch_loss, float loss_scale, bool in_fp32) {
  const Trial trial(model, in_fp32);
  Run run{};
  std::weak_ptr<Storage> last_output;
  std::vector<Module::HookHandle> hooks;
  model.visit([&](Module& module) {
    hooks.push_back(module.on_output([&, layer = &module](const Tensor& output) {
      // A container that hands on its last layer's output has nothing to add.
      if (std::exchange(last_output, output.impl().storage).lock() == output.impl().storage) return output;
      const std::string name = layer->path().empty() ? "(model)" : layer->path();
      run.samples.emplace_back(name, TensorKind::kActivation, output.dtype()).take(output);
      Sample& gradient = run.samples.emplace_back(name, TensorKind::kGradient, output.dtype());
      return record("probe", output, {output}, [&gradient](Gradients& gradients) {
        gradient.take(gradients.of_output());
        gradients.set(0, gradients.of_output());
      });
    }));
  });
  const Tensor loss = batch_loss();
  run.loss = loss.item();
  scaled_backward(loss, loss_scale);

  for (const auto& [name, parameter] : model.parameters()) {
    // Those of vectors are summed and kept in FP32.
    if (parameter.rank() < 2) continue;
    const std::string layer = name.substr(0, name.rfind('.'));
    const auto output = std::ranges::find(run.samples, layer, &Sample::layer);
    const DType stored_as = output != run.samples.end() ? output->stored_as : storage_type(model.precision());
    run.samples.emplace_back(name.ends_with(".weight") ? layer : name, TensorKind::kWeightGradient, stored_as)
        .take(grad(parameter));
  }
  return run;
}

double relative_error(const std::vector<float>& actual, const std::vector<float>& exact) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(static_cast<double>(actual.at(i)) - exact[i], 2);
    size += std::pow(static_cast<double>(exact[i]), 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

std::string risk_of(const Census& census) {
  if (!census.all_finite()) return "not finite in FP32";
  if (census.overflowing > 0) return "overflows";
  if (census.headroom_bits() < kSafeHeadroomBits) return "near overflow";
  if (census.share(census.flushed) > kSafeFlushedShare) return "flushes to zero";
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
  NumericsReport report{loss_scale, LossScaleOptions().cap, own.loss, exact.loss};
  for (size_t i = 0; i < exact.samples.size(); ++i) {
    const Sample& truth = exact.samples[i];
    const Sample& actual = own.samples.at(i);
    if (truth.head.empty()) continue;
    // In an FP16 model, what is kept wider is safe. For any other model this tells what FP16 would do.
    const bool exposed = model.precision() != Precision::kFp16 || actual.stored_as == DType::kFloat16;
    report.tensors.push_back({truth.layer, truth.kind, truth.census, relative_error(actual.head, truth.head),
                              exposed ? risk_of(truth.census) : ""});
    if (!exposed || truth.kind == TensorKind::kActivation) continue;
    const double fitting =
        std::exp2(std::floor(std::log2(loss_scale) + truth.census.headroom_bits() - kSafeHeadroomBits));
    report.recommended_loss_scale = static_cast<float>(std::min<double>(report.recommended_loss_scale, fitting));
  }
  std::ranges::stable_sort(report.tensors, {}, &TensorNumerics::kind);
  return report;
}

}  // namespace mezzo
