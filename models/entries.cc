#include "mezzo/models/entries.h"

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

Shape stored_shape(const Checkpoint& weights, const std::string& name) {
  return weights.tensors.contains(name) ? weights.tensors.at(name).shape : Shape();
}

int64_t count_blocks(const Checkpoint& weights, const std::string& prefix, const std::string& suffix) {
  int64_t count = 0;
  while (weights.tensors.contains(fmt::format("{}{}{}", prefix, count, suffix))) ++count;
  return count;
}

ModelCard imagenet_card(const ModelEntry& entry, const Checkpoint& weights, const Resizing& resizing) {
  const Shape stem = stored_shape(weights, entry.stem);
  require(stem.size() == 4 && (stem[1] == 1 || stem[1] == 3), "{}: {} must take 1 or 3 channels", weights.source,
          entry.stem);
  const std::string bias = entry.head + ".bias";
  return {entry.name,
          false,
          numbered_classes(weights.tensors.contains(bias) ? weights.get(bias).numel() : 0),
          {224, 224, stem[1], true, resizing},
          imagenet_statistics(stem[1])};
}

Counterpart timm_counterpart(const std::string& architecture, const ModelCard& card, const std::string& more) {
  const bool is_grey = card.format.channels != 3;
  return {fmt::format(R"(model = timm.create_model("{}", num_classes={}{}{}))", architecture, card.classes.size(),
                      is_grey ? ", in_chans=1" : "", more),
          is_grey ? std::vector<std::string>{"it takes grey images"} : std::vector<std::string>()};
}

}  // namespace mezzo
