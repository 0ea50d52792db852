#include "mezzo/models/pretrained.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/models/onnx/classifier.h"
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

PretrainedWeights load_onnx(const std::string& file, const std::function<void(const std::string&)>& notice) {
  OnnxSource source = OnnxSource::read(file);
  const OnnxProperties properties = std::exchange(*source.model.mutable_property(), {});
  ModelCard own{std::filesystem::path(file).filename()};
  const OnnxClassifier model = OnnxClassifier::read(std::move(source), own, notice);
  PretrainedWeights pretrained{Checkpoint(model), own};
  pretrained.weights.source = file;
  pretrained.has_folded_norms = model.has_folded_norms();
  read_onnx_card(pretrained, properties, notice);
  return pretrained;
}

}  // namespace

void read_onnx_card(PretrainedWeights& pretrained, const OnnxProperties& properties,
                    const std::function<void(const std::string&)>& notice) {
  std::map<std::string, std::string> metadata;
  for (const onnx::Property& property : properties) metadata[property.key()] = property.value();
  metadata.erase(ModelCard::kGraphKey);
  ModelCard& card = pretrained.card;
  const ModelCard own = card;
  if (metadata.contains(ModelCard::kKey)) {
    pretrained.weights.metadata = metadata;
    card = ModelCard::stored_in(pretrained.weights).value_or(own);
    require((!own.graph || card.classes.size() == own.classes.size()) && card.format.channels == own.format.channels,
            "{}: its {} does not describe its graph", pretrained.weights.source, ModelCard::kKey);
    std::tie(card.model, card.graph) = std::pair(own.model, own.graph);
  } else {
    WeightFiles files(pretrained.weights.source, notice);
    read_preprocessing(pretrained, files, metadata["pretrained_cfg"], notice);
  }
  pretrained.has_fixed_size = own.format.height > 0 && own.format.width > 0;
  if (pretrained.has_fixed_size)
    std::tie(card.format.height, card.format.width) = std::pair(own.format.height, own.format.width);
}

PretrainedWeights PretrainedWeights::load(const std::string& source,
                                          const std::function<void(const std::string&)>& on_notice) {
  const auto notice = [&](const std::string& text) {
    if (on_notice) on_notice(text);
  };
  WeightFiles files(source, on_notice);
  if (is_onnx_file(source) && !files.is_on_hub()) return load_onnx(source, notice);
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
  auto* imported = dynamic_cast<OnnxClassifier*>(&model);
  if (const std::string head = head_of(model, other.model); !has_head_for(other) && !head.empty()) {
    for (const auto& [name, parameter] : model.parameters()) {
      const bool is_another_head = imported != nullptr && weights.tensors.contains(name) &&
                                   numel_of(weights.tensors.at(name).shape) != parameter.numel();
      if (name.starts_with(head + ".") || is_another_head) fitted.weights.set(name, parameter);
    }
  }
  if (card.format.channels != other.format.channels && !entry.stem.empty())
    fitted.weights.set(entry.stem, stem_for(weights.get(entry.stem), other.format.channels));
  if (entry.adapt) entry.adapt(fitted, other);
  imported != nullptr ? imported->load_state_dict(std::move(fitted.weights)) : fitted.weights.restore(model);
}

}  // namespace mezzo
