#pragma once

#include <map>
#include <string>
#include <variant>
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The graph as it was written, before any pass: one node for each call of a public op. Export reads it, and so does the
// CPU's check of a captured step. Nodes are made only while somebody reads.

// All that an op takes from the host, besides its inputs' shapes and types.
using Attributes = std::map<std::string, std::variant<int64_t, float, Shape>>;

struct OpNode {
  template <class T>
  const T& get(const std::string& attribute) const {
    return std::get<T>(attributes.at(attribute));
  }

  std::string_view op;
  std::vector<Tensor> inputs;  // undefined where one is left out
  Attributes attributes;
  std::vector<Tensor> outputs;
  bool is_opaque = false;  // an op of the user's, whatever its name
};

class GraphReader {
 public:
  virtual ~GraphReader() = default;
  virtual void on_node(const OpNode& node) = 0;
  // What is done to a tensor's memory outside ops.
  virtual void on_access(const Tensor& tensor) = 0;
  virtual void on_write(const Tensor& /*tensor*/) {}
  virtual void on_fill(float /*value*/) {}
};

inline bool is_graph_read() { return thread_context().graph_reader != nullptr; }

// What is done within this is no part of the graph.
class [[nodiscard]] OutsideGraph {
  Scoped<GraphReader*> reader_{thread_context().graph_reader, nullptr};
};

// For the first line of an op, where `run` calls that op again: if (is_graph_read()) return as_node(...).
template <class Run>
auto as_node(OpNode node, Run run) {
  GraphReader& reader = *thread_context().graph_reader;
  const OutsideGraph inside;
  auto result = run();
  node.outputs = {result};
  reader.on_node(node);
  return result;
}

}  // namespace mezzo
