#include "mezzo/models/pretrained.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/published.h"

namespace mezzo {
namespace {

// A grey image then gives the same features through either stem.
Tensor stem_for(const Tensor& weight, int64_t channels) {
  const std::vector<float> given = weight.values();
  std::vector<float> values;
  for (auto tap = given.begin(); tap != given.end(); tap += weight.size(3))
    values.insert(values.end(), channels,
                  std::accumulate(tap, tap + weight.size(3), 0.0F) / static_cast<float>(channels));
  return Tensor::from_values(values, {weight.size(0), weight.size(1), weight.size(2), channels});
}

}  // namespace

PretrainedWeights PretrainedWeights::load(const std::string& source,
                                          const std::function<void(const std::string&)>& on_notice) {
  const auto notice = [&](const std::string& text) {
    if (on_notice) on_notice(text);
  };
  WeightFiles files(source, on_notice);
  if (files.is_on_hub()) require_known_architecture(files);
  PretrainedWeights pretrained{files.weights()};
  if (pretrained.weights.metadata.contains(ModelCard::kKey)) {
    pretrained.card = card_of(pretrained.weights);
  } else {
    read_published(pretrained, files, notice);
  }
  return pretrained;
}

// Numbers stand in for names that another's file does not give.
bool PretrainedWeights::has_head_for(const ModelCard& other) const {
  const bool has_names =
      weights.metadata.contains(ModelCard::kKey) || card.classes != numbered_classes(card.classes.size());
  return has_names ? card.classes == other.classes : card.classes.size() == other.classes.size();
}

void PretrainedWeights::restore(Module& model, const ModelCard& other) const {
  const ModelEntry& entry = model_entry(other.model);
  PretrainedWeights fitted = *this;
  if (!has_head_for(other) && !entry.head.empty()) {
    for (const auto& [name, parameter] : model.layer(entry.head).parameters())
      fitted.weights.set(entry.head + "." + name, parameter);
  }
  if (card.format.channels != other.format.channels && !entry.stem.empty())
    fitted.weights.set(entry.stem, stem_for(weights.get(entry.stem), other.format.channels));
  if (entry.adapt) entry.adapt(fitted, other);
  fitted.weights.restore(model);
}

}  // namespace mezzo
