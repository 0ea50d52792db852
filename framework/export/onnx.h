#pragma once

#include <filesystem>
#include <map>

#include "mezzo/framework/module/module.h"

namespace mezzo {

struct OnnxOptions {
  std::string input = "input";
  std::string output = "output";
  // An input or output of four axes is [batch, channels, height, width] in the file, as PyTorch has images.
  bool channels_first = true;
  std::map<std::string, std::string> metadata;
  // The file takes images of any height and width, if the model runs the very same ops on them.
  bool any_image_size = false;
};

// Writes the model in evaluation mode and in FP32, by tracing it on rows of `example`, a batch on its device. The file
// takes any batch size; all other sizes are the example's. Weights of over 2 GB go to FILE.data beside it.
// Throws InvalidInput, naming the layer, for an op that has no ONNX form and for a value that was computed outside ops.
void export_onnx(Module& model, const Tensor& example, const std::filesystem::path& file,
                 const OnnxOptions& options = {});

}  // namespace mezzo
