#pragma once

#include "mezzo/framework/run/model_card.h"

namespace mezzo {

// A ResNet in evaluation mode as an ONNX file, in FP32. It takes "images", normalised and [batch, channels, height,
// width], and gives "logits".
std::string onnx_of(Module& resnet, const ModelCard& card);

}  // namespace mezzo
