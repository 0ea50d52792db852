#pragma once

#include "mezzo/framework/export/onnx_file.h"

namespace mezzo {

// The last layer of a classifier.

struct FoundHead {
  int64_t classes = 0;  // 0 if it had no head, and has been given one
  std::string dropped;  // the op that turned its logits into probabilities, if one did
};

// Marks the weights that have an axis for the classes, and leaves the logits as the one output.
FoundHead find_head(onnx::Graph& graph);
std::string head_layer_of(const onnx::Graph& graph);
// Gives those weights first values for that many classes.
void renew_head(onnx::Graph& graph, int64_t classes);

}  // namespace mezzo
