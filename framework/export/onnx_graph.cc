#include "mezzo/framework/export/onnx_graph.h"

#include <fmt/format.h>

#include <algorithm>

namespace mezzo {

OnnxGraph::Key OnnxGraph::key_of(const Tensor& tensor) {
  return {tensor.impl().storage.get(), tensor.impl().byte_offset, tensor.shape()};
}

OnnxGraph::Name OnnxGraph::new_name(std::string_view kind) {
  return fmt::format("{}/{}_{}", thread_context().work.layer, kind, count_++);
}

void OnnxGraph::name_constant(const Tensor& tensor, const Name& name) { known_[key_of(tensor)] = {tensor, name}; }

void OnnxGraph::bind(const Tensor& tensor, const Value& value) {
  Known& known = known_[key_of(tensor)] = {tensor, "", value};
  known.by_layout[value.channels_first ? 1 : 0] = value.name;
  varies_[tensor.impl().storage.get()] |= !of_constants_.contains(value.name) && !constants.contains(value.name);
}

bool OnnxGraph::was_made_channels_first(const Tensor& tensor) const {
  const auto known = tensor.defined() ? known_.find(key_of(tensor)) : known_.end();
  return known != known_.end() && known->second.made && known->second.made->channels_first;
}

OnnxGraph::Name OnnxGraph::of(const Tensor& tensor) { return in_layout(tensor, false); }
OnnxGraph::Name OnnxGraph::channels_first(const Tensor& tensor) { return in_layout(tensor, tensor.rank() > 0); }

OnnxGraph::Name OnnxGraph::in_layout(const Tensor& tensor, bool channels_first) {
  Known& known = known_.try_emplace(key_of(tensor), tensor).first->second;
  Name& name = known.by_layout[channels_first ? 1 : 0];
  if (!name.empty()) return name;
  if (!known.made) {
    if (varies_[tensor.impl().storage.get()]) note_escape();  // view() of a value
    name = known.given.empty() ? new_name("constant") : std::exchange(known.given, "");
    constants[name] = {tensor, channels_first, {}, thread_context().work.layer};
    return name;
  }
  if (!channels_first) return name = transpose(known.made->name, {0, 2, 3, 1});
  Shape shape = tensor.shape();
  shape.insert(shape.begin(), 4 - shape.size(), 1);
  return name = transpose(tensor.rank() == 4 ? known.made->name : reshape(known.made->name, shape), {0, 3, 1, 2});
}

OnnxGraph::Name OnnxGraph::sizes(const Shape& values) {
  Name name = new_name("sizes");
  constants[name] = {.sizes = values, .layer = thread_context().work.layer};
  return name;
}

std::vector<OnnxGraph::Name> OnnxGraph::add_with_outputs(int count, const std::string& op,
                                                         const std::vector<Name>& inputs,
                                                         const Attributes& attributes) {
  std::vector<Name> outputs(count);
  for (Name& output : outputs) output = new_name(op);
  const auto is_fixed = [&](const Name& name) {
    return name.empty() || of_constants_.contains(name) || constants.contains(name);
  };
  if (!inputs.empty() && std::ranges::all_of(inputs, is_fixed)) of_constants_.insert(outputs.begin(), outputs.end());
  steps.push_back({op, inputs, outputs, attributes, thread_context().work.layer});
  return outputs;
}

OnnxGraph::Name OnnxGraph::add(const std::string& op, const std::vector<Name>& inputs, const Attributes& attributes) {
  return add_with_outputs(1, op, inputs, attributes).front();
}

void OnnxGraph::on_node(const OpNode& node) {
  const OutsideGraph for_constants;
  if (!node.is_opaque && add_form(*this, node)) return;
  bind(node.outputs.front(), add(std::string(node.op), {}));
  steps.back().has_no_form = true;
}

void OnnxGraph::on_access(const Tensor& tensor) {
  if (const auto known = varies_.find(tensor.impl().storage.get()); known != varies_.end() && known->second)
    note_escape();
}

void OnnxGraph::on_write(const Tensor& tensor) {
  if (varies_.contains(tensor.impl().storage.get())) note_escape();
}

void OnnxGraph::note_escape() {
  if (!escaped_in) escaped_in = thread_context().work.layer;
}

}  // namespace mezzo
