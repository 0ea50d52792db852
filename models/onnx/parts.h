#pragma once

#include "mezzo/models/onnx/runner.h"
#include "mezzo/models/onnx/source.h"

namespace mezzo {

struct OnnxModel::Parts {
  Parts(OnnxSource given, const OnnxModelOptions& of_model)
      : source(std::move(given)), options(of_model), graph(source.model) {}

  std::vector<Port> inputs() const;

  // Its parameters and statistics have no values there.
  OnnxSource source;
  OnnxModelOptions options;
  ImportedGraph graph;
  std::map<std::string, OnnxValue> weights;  // by the file's names
  std::optional<OnnxRunner> runner;
};

}  // namespace mezzo
