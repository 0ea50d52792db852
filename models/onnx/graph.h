#pragma once

#include "mezzo/models/onnx/node.h"

namespace mezzo {

// A file's graph as one list of nodes, with the branches of each If laid out flat. It points into the file's model.
struct ImportedGraph {
  // Checks the graph. Throws InvalidInput with all the ops that Mezzo lacks.
  explicit ImportedGraph(const onnx::Model& model);

  int add_value(std::string name, Dependence dependence, int32_t element = 0);
  // Computes the nodes that depend on nothing, and drops them.
  void fold_constants();
  // Drops the nodes and constants that no output needs.
  void prune();

  int64_t opset = 0;
  std::vector<OnnxNode> nodes;
  std::vector<int> inputs;
  std::vector<int> outputs;
  std::vector<const onnx::Port*> input_ports;
  std::map<std::string, int> weights;  // the parameters and statistics, whose values the model must fill in

  // For each value.
  std::vector<std::string> names;
  std::vector<Dependence> dependences;
  std::vector<int32_t> elements;  // the types that the file gives to inputs, weights and constants
  OnnxValues fixed;               // weights and constants
};

// Runs its op, and names the node in an error. The outputs of one that depends on no weight or data are constants.
OnnxValues run_node(NodeCall& call);

// What is left of the memory that constants may take. Throws InvalidInput when it is spent.
class ConstantBudget {
 public:
  void spend(const OnnxValue& constant);

 private:
  int64_t bytes_ = int64_t{1} << 31;
};

// Puts back the ops of PyTorch's that its exporter wrote as several nodes.
void restore_ops(ImportedGraph& graph);

}  // namespace mezzo
