#include "mezzo/models/entries.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/resnet.h"

namespace mezzo {
namespace {

std::unique_ptr<Module> build_resnet(const ModelCard& card) {
  return std::make_unique<ResNet>(
      card.model, ResNetOptions{std::ssize(card.classes), card.format.channels, card.small_images, drop_path_of(card)});
}

std::optional<ModelCard> recognize_resnet(const ModelEntry& entry, const Checkpoint& weights) {
  std::string_view name =
      ResNet::recognize([&](const std::string& weight) { return weights.tensors.contains(weight); });
  const Shape middle = stored_shape(weights, "layer1.0.conv2.weight");
  if (name == "resnet50" && middle == Shape{128, 4, 3, 3}) name = "resnext50_32x4d";
  if (name == "resnet50" && middle == Shape{128, 128, 3, 3}) name = "wide_resnet50_2";
  if (name != entry.name) return std::nullopt;
  ModelCard card = imagenet_card(entry, weights, {});
  card.small_images = name != "resnet50d" && stored_shape(weights, entry.stem).back() == 3;
  return card;
}

Counterpart resnet_counterpart(const ModelCard& card) {
  Counterpart theirs = timm_counterpart(card.model, card);
  if (!card.small_images) return theirs;
  const bool is_type_d = card.model == "resnet50d";
  theirs.python +=
      is_type_d ? "; model.conv1[0].stride = (1, 1)"
                : fmt::format("; model.conv1 = torch.nn.Conv2d({}, 64, 3, 1, 1, bias=False)", card.format.channels);
  theirs.python += "; model.maxpool = torch.nn.Identity()";
  theirs.differences.push_back(fmt::format("as it is for small images, conv1 {}, and there is no max-pool",
                                           is_type_d ? "does not stride" : "is 3x3 at stride 1"));
  return theirs;
}

}  // namespace

std::list<ModelEntry> resnet_entries() {
  std::list<ModelEntry> entries;
  for (const std::string_view name : ResNet::names()) {
    ModelEntry& entry = entries.emplace_back(ModelEntry{std::string(name), build_resnet, 224, "fc",
                                                        name == "resnet50d" ? "conv1.0.weight" : "conv1.weight"});
    entry.recognize = std::bind_front(recognize_resnet, entry);
    if (name == "resnet8" || name == "resnet20" || name == "resnet32" || name == "resnet56" || name == "resnet110") {
      entry.image_size = 32;
      entry.benchmark = {32, 128};
      continue;
    }
    entry.published_as = {entry.name};
    entry.counterpart = resnet_counterpart;
    if (name == "resnet18") entry.benchmark = {32, 512};
  }
  return entries;
}

}  // namespace mezzo
