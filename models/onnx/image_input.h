#pragma once

#include "mezzo/framework/export/onnx_file.h"

namespace mezzo {

// Null unless the graph has one input alone, of floating-point numbers and four axes.
onnx::Port* image_input_of(onnx::Graph& graph);

// With 0 for a size that may vary.
struct OnnxImageInput {
  explicit OnnxImageInput(onnx::Graph& graph);

  std::string name;
  bool channels_first;
  int64_t batch;
  int64_t height;
  int64_t width;
  int64_t channels;
};

}  // namespace mezzo
