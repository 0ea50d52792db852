#include "mezzo/tools/cli/model_card.h"

#include <nlohmann/json.hpp>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

ModelCard card_from_weights(const Checkpoint& checkpoint) {
  const std::string_view model =
      ResNet::recognize([&](const std::string& name) { return checkpoint.tensors.contains(name); });
  require(!model.empty(), "{}: these are not the weights of {}, under torchvision's names", checkpoint.source,
          fmt::join(ResNet::names(), ", "));
  const Tensor stem = checkpoint.get("conv1.weight");
  const Tensor bias = checkpoint.get("fc.bias");
  require(stem.rank() == 4 && (stem.size(3) == 1 || stem.size(3) == 3), "{}: conv1.weight must take 1 or 3 channels",
          checkpoint.source);
  const ImageFormat format{224, 224, stem.size(3), true};
  return {std::string(model), stem.size(1) == 3, numbered_classes(bias.numel()), format,
          imagenet_statistics(format.channels)};
}

}  // namespace

ModelCard card_of(const Checkpoint& checkpoint) try {
  ModelCard card = card_from_weights(checkpoint);
  if (!checkpoint.metadata.contains(kCardKey)) return card;
  const auto json = nlohmann::json::parse(checkpoint.metadata.at(kCardKey));
  require(json.at("classes").size() == card.classes.size(), "{}: it has {} class names for {} outputs",
          checkpoint.source, json["classes"].size(), card.classes.size());
  json["classes"].get_to(card.classes);
  card.format = {json.at("height"), json.at("width"), card.format.channels, json.at("photographs")};
  card.statistics = {json.at("mean"), json.at("deviation")};
  return card;
} catch (const nlohmann::json::exception& error) {
  fail("{}: its {} is damaged: {}", checkpoint.source, kCardKey, error.what());
}

std::string card_json(const ModelCard& card) {
  return nlohmann::json{{"name", card.model},
                        {"classes", card.classes},
                        {"height", card.format.height},
                        {"width", card.format.width},
                        {"channels", card.format.channels},
                        {"photographs", card.format.photographs},
                        {"mean", card.statistics.mean},
                        {"deviation", card.statistics.deviation}}
      .dump();
}

}  // namespace mezzo
