#include "mezzo/framework/optim/groups.h"

#include <cmath>
#include <unordered_map>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

void require_fraction(std::string_view name, float value) {
  require(value >= 0 && value < 1, "{} must be at least 0 and below 1, not {}", name, value);
}

// By the tensor, not its name, because a tied one has several.
using Factors = std::unordered_map<const TensorImpl*, float>;

void assign(Factors& factors, const Module& layer, float factor) {
  for (const NamedTensor& parameter : layer.parameters()) factors[&parameter.tensor.impl()] = factor;
}

ParameterFactor look_up(Factors factors, float otherwise) {
  return [factors = std::move(factors), otherwise](const NamedTensor& parameter) {
    const auto found = factors.find(&parameter.tensor.impl());
    return found != factors.end() ? found->second : otherwise;
  };
}

}  // namespace

UpdateRule sgd_rule(float momentum, bool nesterov) {
  require_fraction("momentum", momentum);
  return {.beta1 = momentum, .nesterov = nesterov};
}

UpdateRule adamw_rule(float beta1, float beta2, float epsilon) {
  require_fraction("beta1", beta1);
  require_fraction("beta2", beta2);
  require(epsilon > 0 && std::isnormal(epsilon), "epsilon must be above 0, not {}", epsilon);
  return {UpdateRule::Kind::kAdamW, "adamw", 2, beta1, beta2, epsilon};
}

UpdateRule adam_rule(float beta1, float beta2, float epsilon) {
  UpdateRule rule = adamw_rule(beta1, beta2, epsilon);
  rule.name = "adam";
  rule.adds_decay_to_gradient = true;
  return rule;
}

UpdateRule composed_rule(std::string name, int moments, std::function<void(ParameterUpdate&)> compose) {
  constexpr int kMaxMoments = 16;
  require(!name.empty() && compose && moments >= 0 && moments <= kMaxMoments,
          "an update rule needs a name, a function, and 0 to {} moments", kMaxMoments);
  return {
      .kind = UpdateRule::Kind::kComposed, .name = std::move(name), .moments = moments, .compose = std::move(compose)};
}

UpdateRule moving_average_rule(float decay) {
  require_fraction("a moving average's decay", decay);
  return {UpdateRule::Kind::kAverage, "moving_average", 0, decay};
}

ParameterFilter in_layers(Module& model, const std::vector<std::string>& layers) {
  Factors inside;
  for (const std::string& layer : layers) assign(inside, model.layer(layer), 1);
  return [factor = look_up(std::move(inside), 0)](const NamedTensor& parameter) { return factor(parameter) != 0; };
}

ParameterFactor layer_rates(Module& model, const std::map<std::string, float>& factors) {
  Factors own;
  for (const auto& [layer, factor] : factors) assign(own, model.layer(layer), factor);  // the outer ones sort first
  return look_up(std::move(own), 1);
}

ParameterFactor decaying_layer_rates(Module& model, const std::vector<std::string>& layers, float decay) {
  require(!layers.empty() && decay > 0 && decay <= 1,
          "layer-wise rates need layers, and a decay above 0 and at most 1");
  const auto factor_of = [&](size_t place) { return std::pow(decay, static_cast<float>(layers.size() - 1 - place)); };
  Factors own;
  for (size_t place = 0; place < layers.size(); ++place) assign(own, model.layer(layers[place]), factor_of(place));
  float latest = factor_of(0);
  for (const NamedTensor& parameter : model.parameters())
    latest = own.try_emplace(&parameter.tensor.impl(), latest).first->second;
  return look_up(std::move(own), 1);
}

}  // namespace mezzo
