#pragma once

#include "mezzo/models/onnx/graph.h"
#include "mezzo/models/onnx/layers.h"

namespace mezzo {

// Runs a graph's nodes in order, each run of one layer's nodes as a call of that module, so that hooks, precisions and
// blame find them. What depends on shapes alone is computed once for each shape of the inputs.
class OnnxRunner {
 public:
  OnnxRunner(const ImportedGraph& graph, OnnxLayers& layers);

  OnnxValues run(OnnxLayer& root, const OnnxValues& inputs);

 private:
  // Of the nodes from `begin` up to `end`.
  struct LayerCall {
    OnnxLayer* layer = nullptr;
    size_t begin = 0;
    size_t end = 0;
    // The values that its hooks see.
    int input = -1;
    int output = -1;
    std::vector<LayerCall> inner;
  };

  struct Frame {
    OnnxValues values;
    Device device;
    bool knows_shapes = false;
    bool has_read_data = false;
    ConstantBudget budget;
  };

  void plan_calls(OnnxLayers& layers);
  void plan_releases();
  const OnnxValue& value_in(const Frame& frame, int value) const;
  void run_nodes(const LayerCall& call, const OnnxLayer& layer, Frame& frame) const;
  void run_layer(const LayerCall& call, Frame& frame) const;
  void run_one(size_t place, const OnnxLayer& layer, Frame& frame) const;

  const ImportedGraph& graph_;
  LayerCall whole_;
  std::vector<const OnnxLayer*> linear_layers_;  // for each node
  std::vector<std::vector<int>> releases_;       // after each node
  std::vector<int> kept_;                        // the values of shapes that other nodes read
  std::map<std::string, OnnxValues> known_;      // those, by the inputs' shapes
};

}  // namespace mezzo
