#pragma once

#include "mezzo/framework/export/onnx.h"
#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/export/onnx_graph.h"

namespace mezzo {

// A model's forward pass for any batch size, with only the steps that its output needs.
struct ExportedModel {
  struct Port {
    Shape shape;  // with -1 for the batch's size, and -2 for another size that varies
    DType dtype = DType::kFloat32;
  };

  OnnxGraph graph;
  Port input;
  Port output;
};

ExportedModel exported_model(Module& model, const Tensor& example, const OnnxOptions& options);
// What export_onnx() writes.
onnx::Model onnx_model_of(Module& model, const Tensor& example, const OnnxOptions& options);

}  // namespace mezzo
