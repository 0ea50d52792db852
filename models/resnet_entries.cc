#include "mezzo/models/entries.h"

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/models/resnet.h"
#include "mezzo/models/resnet_onnx.h"

namespace mezzo {
namespace {

std::unique_ptr<Module> build(const ModelCard& card) {
  return std::make_unique<ResNet>(card.model,
                                  ResNetOptions{std::ssize(card.classes), card.format.channels, card.small_images});
}

std::optional<ModelCard> recognize(std::string_view name, const Checkpoint& checkpoint) {
  if (ResNet::recognize([&](const std::string& weight) { return checkpoint.tensors.contains(weight); }) != name)
    return std::nullopt;
  const Tensor stem = checkpoint.get("conv1.weight");
  require(stem.rank() == 4 && (stem.size(3) == 1 || stem.size(3) == 3), "{}: conv1.weight must take 1 or 3 channels",
          checkpoint.source);
  const ImageFormat format{224, 224, stem.size(3), true};
  return ModelCard{std::string(name), stem.size(1) == 3, numbered_classes(checkpoint.get("fc.bias").numel()), format,
                   imagenet_statistics(format.channels)};
}

}  // namespace

std::list<ModelEntry> resnet_entries() {
  std::list<ModelEntry> entries;
  for (const std::string_view name : ResNet::names()) {
    ModelEntry& entry = entries.emplace_back(
        ModelEntry{std::string(name), build, 224, "fc", "conv1.weight",
                   [name](const Checkpoint& checkpoint) { return recognize(name, checkpoint); }, onnx_of});
    if (name == "resnet18") {
      entry.benchmark = {32, 512};
    } else if (name != "resnet34" && name != "resnet50" && name != "resnet101") {
      entry.image_size = 32;
      entry.benchmark = {32, 128};
    }
  }
  return entries;
}

}  // namespace mezzo
