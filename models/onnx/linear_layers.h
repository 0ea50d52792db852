#pragma once

#include "mezzo/models/onnx/graph.h"
#include "mezzo/models/onnx/layers.h"

namespace mezzo {

// Marks the layers that can take an adapter: nothing reads their weight but as the matrix of a matmul. Returns each
// node's, or null.
std::vector<const OnnxLayer*> find_linear_layers(const ImportedGraph& graph, const OnnxLayers& layers);

}  // namespace mezzo
