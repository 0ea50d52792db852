#pragma once

#include <functional>
#include <map>

#include "mezzo/framework/module/module.h"
#include "mezzo/framework/optim/schedule.h"

namespace mezzo {

// One parameter, as a rule of your own sees it. Assign the new weight and moments, or change them in place: they are
// copies, which the optimizer takes over only if it commits the step.
struct ParameterUpdate {
  std::string name;
  Tensor weight;                // FP32, like all here
  std::vector<Tensor> moments;  // zeros at first
  Tensor gradient;              // the true one, averaged and clipped
  // Scalars on the device, so that a replay sees them change.
  Tensor lr;
  Tensor count;  // of this parameter's updates, from 1
  float weight_decay = 0;
};

// How a group's parameters move.
struct UpdateRule {
  enum class Kind : uint8_t { kSgd, kAdamW, kComposed, kAverage };

  Kind kind = Kind::kSgd;
  std::string name = "sgd";
  int moments = 1;
  float beta1 = 0;  // also SGD's momentum, and an average's decay
  float beta2 = 0;
  float epsilon = 0;
  bool nesterov = false;
  std::function<void(ParameterUpdate&)> compose;
  int least_rank = 0;  // of the parameters that it can take
  // Whether `compose` touches no tensors but its update's. A GPU then runs it on several small parameters at once.
  bool is_independent = false;
  bool adds_decay_to_gradient = false;  // for Adam
};

UpdateRule sgd_rule(float momentum = 0, bool nesterov = false);
UpdateRule adamw_rule(float beta1 = 0.9F, float beta2 = 0.999F, float epsilon = 1e-8F);
// As torch.optim.Adam, whose weight decay is part of the gradient.
UpdateRule adam_rule(float beta1 = 0.9F, float beta2 = 0.999F, float epsilon = 1e-8F);
// A rule of your own, written with ops. It is captured with the step, so it cannot read a tensor on the host.
UpdateRule composed_rule(std::string name, int moments, std::function<void(ParameterUpdate&)> compose);
// Keeps a moving average of parameters that other groups train; see AveragedWeights. Each update moves it by
// 1 - decay of the distance, times the group's schedule.
UpdateRule moving_average_rule(float decay = 0.999F);

using ParameterFilter = std::function<bool(const NamedTensor& parameter)>;
using ParameterFactor = std::function<float(const NamedTensor& parameter)>;

struct ParameterGroup {
  // A parameter belongs to the first group that takes it; with no filter, this one takes all that are left. A moving
  // average chooses among all.
  ParameterFilter of;
  UpdateRule rule;
  float lr = 1e-3F;
  float weight_decay = 0;
  RateCurve schedule;
  // Within the group: which get no weight decay, and what multiplies each one's rate.
  ParameterFilter no_decay;
  ParameterFactor lr_factor;
};

// Not part of the API: the numbers of a group that the host may change between two steps.
struct GroupSettings {
  float lr = 0;
  float weight_decay = 0;
  float beta1 = 0;
  float beta2 = 0;
  float epsilon = 0;

  bool operator==(const GroupSettings&) const = default;
};

// By the number of axes, as timm tells them apart.
inline bool is_norm_or_bias(const NamedTensor& parameter) { return parameter.tensor.rank() < 2; }
inline bool is_matrix_or_filter(const NamedTensor& parameter) { return parameter.tensor.rank() >= 2; }

// These throw InvalidInput if the model has no such layer.
ParameterFilter in_layers(Module& model, const std::vector<std::string>& layers);
// A parameter gets the factor of the innermost of these layers that holds it, or else 1.
ParameterFactor layer_rates(Module& model, const std::map<std::string, float>& factors);
// `layers` run from input to output. The last gets 1, and each one before it `decay` times the next one's. A parameter
// in none of them goes with the one that the model lists before it, or else with the first.
ParameterFactor decaying_layer_rates(Module& model, const std::vector<std::string>& layers, float decay);

}  // namespace mezzo
