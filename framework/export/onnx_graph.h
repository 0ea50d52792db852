#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <tuple>
#include <variant>

#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// One forward pass in ONNX's terms. onnx_forms.cc says how each op is written.
class OnnxGraph final : public GraphReader {
 public:
  using Name = std::string;

  // ONNX convolves and pools [batch, channels, height, width]. A value stays so until an op needs it otherwise.
  struct Value {
    Value(Name of, bool is_channels_first = false) : name(std::move(of)), channels_first(is_channels_first) {}

    Name name;
    bool channels_first;
  };

  struct Step {
    std::string op;
    std::vector<Name> inputs;
    std::vector<Name> outputs;
    Attributes attributes;
    std::string layer;
    bool has_no_form = false;  // so `op` is Mezzo's name

    bool operator==(const Step&) const = default;
  };

  struct Constant {
    Tensor tensor;
    bool channels_first = false;
    Shape sizes;  // int64, if there is no tensor
    std::string layer;
  };

  // A constant keeps this name, if it is used.
  void name_constant(const Tensor& tensor, const Name& name);
  void bind(const Tensor& tensor, const Value& value);

  // A tensor that no op has made is a constant.
  Name of(const Tensor& tensor);
  // Of a tensor with fewer than four axes too, as it would broadcast.
  Name channels_first(const Tensor& tensor);
  bool was_made_channels_first(const Tensor& tensor) const;

  Name number(float value) { return of(Tensor::full({}, value)); }
  Name sizes(const Shape& values);
  Name add(const std::string& op, const std::vector<Name>& inputs, const Attributes& attributes = {});
  std::vector<Name> add_with_outputs(int count, const std::string& op, const std::vector<Name>& inputs,
                                     const Attributes& attributes);
  Name reshape(const Name& x, const Shape& shape) { return add("Reshape", {x, sizes(shape)}); }
  Name transpose(const Name& x, const Shape& order) { return add("Transpose", {x}, {{"perm", order}}); }
  Name cast(const Name& x, int32_t type) { return add("Cast", {x}, {{"to", int64_t{type}}}); }

  void on_node(const OpNode& node) override;
  // What is done to a value outside ops is missing from the graph.
  void on_access(const Tensor& tensor) override;
  void on_write(const Tensor& tensor) override;

  // The first layer that did so.
  std::optional<std::string> escaped_in;
  std::vector<Step> steps;
  std::map<Name, Constant> constants;

 private:
  using Key = std::tuple<const void*, int64_t, Shape>;
  struct Known {
    Tensor held;  // so that no other tensor gets its address
    Name given;
    std::optional<Value> made;
    std::array<Name, 2> by_layout;
  };

  static Key key_of(const Tensor& tensor);
  Name in_layout(const Tensor& tensor, bool channels_first);
  Name new_name(std::string_view kind);
  void note_escape();

  std::map<Key, Known> known_;
  std::set<Name> of_constants_;            // values that do not depend on the input
  std::map<const Storage*, bool> varies_;  // for the memory of all that is known, whether it does
  int64_t count_ = 0;
};

// Adds the steps of that node, and binds its outputs. False if the op has no ONNX form.
bool add_form(OnnxGraph& graph, const OpNode& node);

}  // namespace mezzo
