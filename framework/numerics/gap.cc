#include "mezzo/framework/numerics/gap.h"

#include <algorithm>
#include <cmath>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/numerics/histogram.h"

namespace mezzo {
namespace {

std::vector<float> start_of(const Tensor& tensor) {
  return tensor.alias({std::min<int64_t>(tensor.numel(), 1 << 16)}).values();
}

struct Headroom final : Observer {
  void on_forward(std::string_view, const std::vector<Tensor>&, const Tensor&) override {}
  void on_gradient(const Node&, const Tensor& gradient, bool) override {
    if (gradient.dtype() == DType::kFloat16) bits = std::min(bits, histogram_of(gradient).headroom_bits());
  }

  double bits = INFINITY;
};

struct Fp8Floor final : Fp8Watcher {
  void on_cast(const Site&, Fp8Tensor which, const Tensor& tensor, const Tensor& inverse_scale) override {
    if (!format_of(which).is_e4m3()) return;
    const std::vector<float> values = start_of(tensor);
    const float two_steps = 0x1p-8F * inverse_scale.item();
    const auto zeros = std::ranges::count(values, 0);
    const auto low = std::ranges::count_if(values, [&](float value) { return std::abs(value) < two_steps; }) - zeros;
    is_reached = is_reached || 2 * low > std::ssize(values) - zeros;
  }

  bool is_reached = false;
};

// In a deep network, rounding alone can turn a gradient any way, but it leaves the sizes of its elements alike. Each
// element counts, as it does for Adam, unless FP32 would lose it beside the largest.
bool has_lost_elements(const std::vector<float>& own, const std::vector<float>& exact) {
  float largest = 0;
  for (const float value : exact) largest = std::max(largest, std::abs(value));
  int64_t counted = 0;
  int64_t lost = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    if (std::abs(exact[i]) <= largest * 0x1p-24F) continue;
    ++counted;
    lost += std::abs(own[i]) < std::abs(exact[i]) / 16 ? 1 : 0;
  }
  return 4 * lost > counted;
}

double norm_of_all(const std::vector<std::vector<float>>& tensors) {
  double squares = 0;
  for (const std::vector<float>& tensor : tensors) {
    for (const double value : tensor) squares += value * value;
  }
  return std::sqrt(squares);
}

}  // namespace

double relative_error(const std::vector<float>& actual, const std::vector<float>& exact) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    if (std::isinf(exact[i]) && actual[i] == exact[i]) continue;  // a mask
    error += std::pow(static_cast<double>(actual.at(i)) - exact[i], 2);
    size += std::pow(static_cast<double>(exact[i]), 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

BatchReading::BatchReading(StepModels& models, const BatchLoss& loss, float loss_scale, bool in_fp32) {
  Trial trial(models, in_fp32);
  // FP8's scales are for the steps' own loss scale. With none, each cast measures its tensor.
  for (const auto& model : models.all) model->fp8->scales.fill(0);
  trial.watcher = [&](const Tensor& output) {
    if (is_floating(output.dtype())) outputs.push_back(start_of(output));
  };
  Fp8Floor floor;
  const Scoped<Fp8Watcher*> watching(thread_context().fp8_watcher, &floor);
  const Tensor result = loss();
  Headroom headroom;
  const Scoped<Observer*> observing(thread_context().observer, in_fp32 ? nullptr : &headroom);
  if (requires_grad(result)) trial.backward(result, loss_scale);
  headroom_bits = headroom.bits;
  has_flushed_fp8 = floor.is_reached;
  is_finite = !trial.has_overflowed() && std::isfinite(result.item());
  for (const Slot& slot : models.trained_parameters()) {
    for (float& value : gradients.emplace_back(start_of(grad(slot.tensor))))
      is_finite = std::isfinite(value /= loss_scale) && is_finite;
  }
}

std::vector<bool> large_gaps(const BatchReading& own, const BatchReading& exact) {
  std::vector<bool> gaps;
  for (size_t i = 0; i < exact.outputs.size(); ++i) {
    const bool is_alike = i < own.outputs.size() && own.outputs[i].size() == exact.outputs[i].size();
    gaps.push_back(is_alike && !(relative_error(own.outputs[i], exact.outputs[i]) <= kLargeActivationError));
  }
  for (size_t i = 0; i < exact.gradients.size(); ++i)
    gaps.push_back(has_lost_elements(own.gradients[i], exact.gradients[i]));
  const double size = norm_of_all(own.gradients);
  const double exact_size = norm_of_all(exact.gradients);
  gaps.push_back(size > 4 * exact_size || exact_size > 4 * size);
  gaps.push_back(own.has_flushed_fp8);
  return gaps;
}

}  // namespace mezzo
