#include "mezzo/framework/numerics/checks.h"
#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

double norm_of(const std::vector<float>& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

// The loss's slope along a unit direction of one parameter.
double slope_along(const Tensor& parameter, const std::vector<float>& direction, const BatchLoss& loss, float step) {
  const NoGrad no_grad;
  const Tensor original = copy_of(without_fetching(parameter));
  const auto loss_at = [&](float distance) {
    std::vector<float> values = original.values();
    for (size_t i = 0; i < values.size(); ++i) values[i] += distance * direction[i];
    parameter.copy_from(Tensor::from_values(values, parameter.shape()));
    return static_cast<double>(loss().item());
  };
  try {
    const double slope = (loss_at(step) - loss_at(-step)) / (2.0 * step);
    parameter.copy_from(original);
    return slope;
  } catch (...) {
    parameter.copy_from(original);
    throw;
  }
}

}  // namespace

void StateSnapshot::add(const std::string& name, const Tensor& tensor) {
  if (!tensor.defined()) return;
  std::vector<uint8_t>& bytes = parts_[name];
  bytes.resize(bytes.size() + tensor.bytes());
  tensor.read_bytes(bytes.data() + bytes.size() - tensor.bytes());
}

StateSnapshot::StateSnapshot(const Module& model) {
  ModelState& state = whole_state_of(model, "a snapshot");
  state.arrange();
  for (const Slot& slot : state.parameters) add(slot.name, slot.tensor);
  for (const Slot& slot : state.buffers) add(slot.name, slot.tensor);
  add("the low-precision copies", state.low_copies);
  add("the committed buffers", state.is_carried ? state.staged : state.committed);
}

StateSnapshot::StateSnapshot(const Module& model, const Optimizer& optimizer) : StateSnapshot(model) {
  const std::vector<Slot>& slots = optimizer.transaction().model().parameters;
  const Updates& updates = optimizer.transaction().updates();
  for (size_t i = 0; i < slots.size(); ++i) {
    for (const int which : updates.kinds_kept(i))
      add((which == Updates::kAverage ? "the average of " : "a moment of ") + slots[i].name, updates.kept(i, which));
  }
  add("the averages of the buffers", updates.average_buffers);
  add("the parameters' counts of updates", updates.counts);
  const StepStatus status = optimizer.status();
  const std::string clock = fmt::format("{} {}", status.updates(), status.lr);
  parts_["the schedule"].assign(clock.begin(), clock.end());
}

std::vector<std::string> StateSnapshot::differences(const StateSnapshot& other) const {
  decltype(parts_) unlike;
  std::ranges::set_symmetric_difference(parts_, other.parts_, std::inserter(unlike, unlike.end()));
  std::vector<std::string> names;
  std::ranges::copy(std::views::keys(unlike), std::back_inserter(names));
  return names;
}

std::vector<GradientError> gradient_errors(Module& model, const BatchLoss& loss, float step) {
  StepModels models = StepModels::of(model, "examining a batch");
  const Trial trial(models, true);
  const Tensor start = loss();
  // Below this, a slope is lost in the rounding of an FP32 loss.
  const double noise = std::abs(start.item()) * 0x1p-16 / step;
  trial.backward(start, 1);
  const BatchLoss same_loss = [&] {
    trial.rewind();
    return loss();
  };
  std::vector<GradientError> errors;
  for (const auto& [name, parameter] : model.parameters()) {
    if (!requires_grad(parameter)) continue;
    const std::vector<float> gradient = grad(parameter).values();
    const double size = norm_of(gradient);
    double worst = 0;
    // Along the gradient itself, which tests its size, and along random signs, which find what it leaves out.
    for (uint64_t turn = size > 0 ? 0 : 1; turn < 3; ++turn) {
      std::vector<float> direction(gradient.size());
      for (size_t i = 0; i < direction.size(); ++i) {
        const double sign = (random_bits(turn, i) & 1) == 0 ? 1 : -1;
        direction[i] = static_cast<float>(turn == 0 ? gradient[i] / size : sign / std::sqrt(direction.size()));
      }
      const double claimed = std::inner_product(gradient.begin(), gradient.end(), direction.begin(), 0.0);
      const double miss = std::abs(slope_along(parameter, direction, same_loss, step) - claimed);
      const double error = miss == 0 ? 0 : miss / (size + noise);
      if (std::isnan(error) || error > worst) worst = error;
    }
    errors.push_back({name, worst});
  }
  return errors;
}

}  // namespace mezzo
