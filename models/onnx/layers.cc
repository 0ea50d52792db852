#include "mezzo/models/onnx/layers.h"

#include <absl/strings/str_split.h>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/onnx/annotations.h"

namespace mezzo {

namespace {

constexpr size_t kDeepestName = 32;

// Checkpoints keep the slash for themselves, and their header must be UTF-8.
std::vector<std::string> parts_of_name(const std::string& name) {
  std::vector<std::string> parts = absl::StrSplit(name.substr(0, 1000), absl::ByAnyChar("./"), absl::SkipEmpty());
  if (parts.size() > kDeepestName) parts.erase(parts.begin() + kDeepestName - 1, parts.end() - 1);
  for (std::string& part : parts) {
    const std::string shown = fmt::format("{:?}", part);
    part = shown.substr(1, shown.size() - 2);
  }
  return parts;
}

}  // namespace

Tensor OnnxLayer::forward(const Tensor& x) {
  require(body_ != nullptr, "{} is a layer of an ONNX model, and can neither run by itself nor recompute", path());
  return (*body_)(x);
}

OnnxLayers OnnxLayers::of_finished(OnnxLayer& root) {
  OnnxLayers layers(root);
  layers.is_finished_ = true;
  std::map<std::string, OnnxLayer*> by_path;
  root.visit([&](Module& module) {
    auto* layer = by_path[module.path()] = dynamic_cast<OnnxLayer*>(&module);
    if (layer == nullptr) return;
    if (layer->has_adapter()) layers.owners_[&layer->matrix().impl()] = layer;
    const size_t dot = module.path().rfind('.');
    if (layer != &root)
      layers.children_[{by_path[module.path().substr(0, dot != std::string::npos ? dot : 0)],
                        module.path().substr(dot + 1)}] = layer;
  });
  return layers;
}

std::string OnnxLayers::free_name(const OnnxLayer& owner, std::string name) {
  for (int count = 0; (count = taken_[{&owner, name}]++) > 0;) name += fmt::format("_{}", count);
  return name;
}

std::vector<OnnxLayer*> OnnxLayers::chain_to(const std::string& path) {
  std::vector<OnnxLayer*> chain;
  for (OnnxLayer* owner = &root_; const std::string& part : parts_of_name(path)) {
    OnnxLayer*& child = children_[{owner, part}];
    if (child == nullptr && is_finished_) break;
    if (child == nullptr) child = &owner->add(free_name(*owner, part), OnnxLayer());
    owner = chain.emplace_back(child);
  }
  return chain;
}

OnnxLayer* OnnxLayers::owner_of(const Tensor& parameter) const {
  const auto found = owners_.find(&parameter.impl());
  return found != owners_.end() ? found->second : nullptr;
}

std::pair<OnnxLayer*, std::string> OnnxLayers::place_for(const std::string& name) {
  const size_t cut = name.find_last_of("./");
  const std::vector<OnnxLayer*> chain = chain_to(cut != std::string::npos ? name.substr(0, cut) : "");
  const std::vector<std::string> last = parts_of_name(name.substr(cut + 1));
  OnnxLayer* owner = chain.empty() ? &root_ : chain.back();
  return {owner, free_name(*owner, last.empty() ? "weight" : last[0])};
}

OnnxValue OnnxLayers::add(const onnx::Weight& weight, const Tensor& values) {
  const std::string layout = property_of(weight.property(), kLayoutKey);
  const bool is_filter = layout == "filter" && values.rank() == 4;
  const AxisOrder order = is_filter                                      ? channels_last(4)
                          : layout == "transposed" && values.rank() == 2 ? AxisOrder{1, 0}
                                                                         : plain_order(values.rank());
  const auto [owner, name] = place_for(property_of(weight.property(), kNameKey));
  if (role_of(weight) == WeightRole::kStatistic) return owner->add_buffer(name, values);
  Tensor stored = values;
  if (!std::ranges::is_sorted(order)) {
    const OpInterior no_op;
    stored = copy_of(OnnxValue(values).dense(order));
  }
  const Tensor parameter = is_filter ? owner->add_filter(name, stored) : owner->add_parameter(name, stored);
  if (name == "weight") owners_[&parameter.impl()] = owner;
  for (const std::string& tie : lines_of(property_of(weight.property(), kTiesKey))) {
    const auto [other, other_name] = place_for(tie);
    other->add_parameter(other_name, parameter);
  }
  return {parameter, order};
}

}  // namespace mezzo
