#include "mezzo/models/onnx/image_input.h"

#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

onnx::Port* image_input_of(onnx::Graph& graph) {
  std::vector<onnx::Port*> ports;
  for (onnx::Port& port : *graph.mutable_input()) {
    if (std::ranges::count(graph.weight(), port.name(), &onnx::Weight::name) == 0) ports.push_back(&port);
  }
  const bool is_of_images = ports.size() == 1 && ports[0]->type().tensor().shape().axis_size() == 4 &&
                            dtype_of(ports[0]->type().tensor().element()) == DType::kFloat32;
  return is_of_images ? ports[0] : nullptr;
}

OnnxImageInput::OnnxImageInput(onnx::Graph& graph) {
  const onnx::Port* port = image_input_of(graph);
  if (port == nullptr) fail("it does not take images, which are one floating-point input of four axes");
  const auto size = [&](int axis) { return std::max<int64_t>(port->type().tensor().shape().axis(axis).size(), 0); };
  const auto is_of_channels = [&](int axis) { return size(axis) == 1 || size(axis) == 3; };
  name = port->name();
  channels_first = is_of_channels(1) || !is_of_channels(3);
  batch = size(0);
  height = size(channels_first ? 2 : 1);
  width = size(channels_first ? 3 : 2);
  channels = size(channels_first ? 1 : 3) > 0 ? size(channels_first ? 1 : 3) : 3;
  require((channels == 1 || channels == 3) && std::max(height, width) <= 4096,
          "its images have {} channels and a size of {}x{}; Mezzo loads 1 or 3, up to 4096x4096", channels, height,
          width);
}

}  // namespace mezzo
