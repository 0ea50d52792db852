#pragma once

#include <functional>
#include <string>

#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/onnx/value.h"

namespace mezzo {

// What a value depends on. Each includes those before it.
enum class Dependence : uint8_t {
  kNothing,  // so it is computed as the file is loaded
  kShapes,   // once for each shape of the inputs
  kWeights,
  kData,
};

// A node of the file, or one that stands for several. Values are numbered, and -1 is one that is left out.
struct OnnxNode {
  // Whether it reads more than the shape and type of that input.
  bool reads_elements_of(size_t input) const;
  // Null if it has none.
  const onnx::Attribute* attribute(std::string_view name) const;
  std::string description() const;

  std::string op;
  std::vector<int> inputs;
  std::vector<int> outputs;
  const onnx::Node* written = nullptr;
  std::string layer;
  Dependence dependence = Dependence::kData;
  // In a branch of an If: it runs only where that value is `branch`.
  int condition = -1;
  bool branch = false;
};

// What an op reads as it runs.
struct NodeCall {
  bool has(size_t input) const { return input < inputs.size() && inputs[input].exists(); }
  // Throws InvalidInput if it is left out.
  const OnnxValue& operator[](size_t input) const;
  Tensor plain_or_none(size_t input) const { return has(input) ? inputs[input].plain() : Tensor(); }
  // Whether something reads that output.
  bool wants(size_t output) const { return output < node.outputs.size() && node.outputs[output] >= 0; }

  // Attributes.
  int64_t integer(std::string_view name, int64_t otherwise) const;
  bool flag(std::string_view name, bool otherwise = false) const { return integer(name, otherwise ? 1 : 0) != 0; }
  float real(std::string_view name, float otherwise) const;
  Shape integers(std::string_view name, const Shape& otherwise = {}) const;
  // The place of its text among the choices, of which the first is the default.
  int choice(std::string_view name, std::initializer_list<std::string_view> choices) const;

  // An input that the host reads, or the attribute that older opsets have for it.
  std::optional<Shape> integers_at(size_t input, std::string_view attribute = "");
  std::optional<std::vector<float>> reals_at(size_t input, std::string_view attribute = "");
  // Each must be there, and be one number.
  int64_t integer_at(size_t input, std::string_view attribute = "", std::optional<int64_t> otherwise = {});
  float real_at(size_t input, std::string_view attribute = "", std::optional<float> otherwise = {});

  // The inputs, where weights and constants have the type of the 16-bit activations among them, as a user would cast
  // them to keep a residual stream narrow.
  std::vector<OnnxValue> narrowed_inputs(Dependence up_to = Dependence::kWeights) const;

  const OnnxNode& node;
  std::vector<OnnxValue> inputs;
  std::vector<Dependence> dependences;  // of the inputs
  int64_t opset;
  Device device;
  bool is_training = false;
  bool is_frozen = false;
  // The host has read a value that is no constant, so shapes may differ for inputs of the same shapes.
  bool has_read_data = false;
  // If it is set, attention runs step by step, and its scores pass through this.
  std::function<Tensor(const Tensor&)> on_scores;
};

using OnnxValues = std::vector<OnnxValue>;

struct OnnxOp {
  template <std::invocable<NodeCall&> Run>
  OnnxOp(Run of_op, size_t most_inputs, size_t most_outputs = 1) : inputs(most_inputs), outputs(most_outputs) {
    run = [of_op](NodeCall& call) -> OnnxValues {
      if constexpr (std::is_same_v<std::invoke_result_t<Run, NodeCall&>, OnnxValues>) {
        return of_op(call);
      } else {
        return {OnnxValue(of_op(call))};
      }
    };
  }

  std::function<OnnxValues(NodeCall&)> run;
  size_t inputs;
  size_t outputs;
};

inline constexpr size_t kAnyCount = SIZE_MAX;
using OnnxOps = std::map<std::string, OnnxOp, std::less<>>;

// By ONNX's names. Those that begin with a dot stand for several nodes; see restoring.cc.
const OnnxOps& onnx_ops();

// The parts of that table.
OnnxOps pointwise_ops();
OnnxOps shape_ops();
OnnxOps index_ops();
OnnxOps reduction_ops();
OnnxOps matrix_ops();
OnnxOps norm_ops();
OnnxOps image_ops();
OnnxOps attention_ops();
OnnxOps recurrent_ops();
OnnxOps random_ops();

// `op` of the values, broadcast. It gets them compact, in the order of the largest.
OnnxValue combine(const OnnxValues& values, const std::function<Tensor(const std::vector<Tensor>&)>& op);
// Concatenated, in the order of the largest.
OnnxValue joined(const OnnxValues& parts, int64_t axis);

}  // namespace mezzo
