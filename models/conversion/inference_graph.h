#pragma once

#include <set>

#include "mezzo/models/conversion/conversion.h"
#include "mezzo/models/conversion/op_traits.h"
#include "mezzo/models/onnx/graph.h"
#include "mezzo/models/onnx/source.h"

namespace mezzo {

// A file's graph for evaluation, node for node as a runtime would run it, with the type of each value. Each reader of
// a small constant has a copy of its own, so that it can be scaled by itself.
class InferenceGraph {
 public:
  struct Use {
    int node;
    size_t input;
  };

  explicit InferenceGraph(OnnxSource given);
  InferenceGraph(const InferenceGraph&) = delete;
  InferenceGraph& operator=(const InferenceGraph&) = delete;

  int node_count() const { return static_cast<int>(graph.nodes.size()); }
  int value_count() const { return static_cast<int>(graph.fixed.size()); }
  const OnnxNode& node(int place) const { return graph.nodes[place]; }
  OnnxNodeName name_of(int place) const { return {node_names[place], node(place).written->op(), node(place).layer}; }
  bool is_float(int value) const { return value >= 0 && dtype_of(graph.elements[value]) == DType::kFloat32; }
  bool is_constant(int value) const { return graph.fixed[value].exists(); }
  bool is_data(int value) const { return graph.dependences[value] == Dependence::kData; }
  // Whether that input is floating-point, and has the node's own type.
  bool is_operand(int place, size_t input) const;
  std::vector<int> operands_of(int place) const;
  // Those that are floating-point, and attention's scores.
  std::vector<int> results_of(int place) const;

  OnnxSource source;  // without its weights' values
  ImportedGraph graph;

  // For each node.
  std::vector<std::string> node_names;  // no two are alike
  std::vector<int> scores;              // a value that stands for attention's; else -1
  std::vector<std::vector<int>> last_reads;
  // For each value.
  std::vector<int> makers;                // -1 for inputs and constants
  std::vector<std::vector<Use>> readers;  // of its elements
  std::vector<int> originals;             // what a constant is a copy of; else itself
  std::vector<bool> varies;               // from batch to batch

 private:
  void load_weights();
  void fold_casts();
  void copy_small_constants();
  void link();
};

// FP32 for all that is no 16-bit float.
DType half_type_of(int32_t element);
// Adds a number if the name is taken, and takes it.
std::string take_name(std::set<std::string>& taken, const std::string& name);

}  // namespace mezzo
