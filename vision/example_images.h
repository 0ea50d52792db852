#pragma once

#include "mezzo/models/conversion/conversion.h"
#include "mezzo/models/onnx/image_input.h"
#include "mezzo/vision/resume.h"

namespace mezzo {

// Images of the run's data, spread evenly over it and prepared as the card says, as inputs of an ONNX graph.
OnnxInputs example_images(const OnnxImageInput& input, const ModelCard& card, const config::Run& run,
                          const Notify& notice);

// The same for any file that takes images. They are prepared as the run says, or else the file or the configs beside
// it.
OnnxInputs example_images(const std::string& file, const config::Run& run, const Notify& notice);

}  // namespace mezzo
