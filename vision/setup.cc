#include "mezzo/vision/setup.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/vision/resume.h"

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

void load_first_weights(Checkpoint weights, const ModelCard& theirs, const Setup& setup, const Notify& notify) {
  const ModelCard& ours = setup.card;
  const bool keeps_head = weights.metadata.contains(ModelCard::kKey) ? theirs.classes == ours.classes
                                                                     : theirs.classes.size() == ours.classes.size();
  const ModelEntry& entry = model_entry(ours.model);
  if (!keeps_head && !entry.head.empty()) {
    for (const auto& [name, parameter] : setup.model->layer(entry.head).parameters())
      weights.set(entry.head + "." + name, parameter);
  }
  if (theirs.format.channels != ours.format.channels && !entry.stem.empty())
    weights.set(entry.stem, stem_for(weights.get(entry.stem), ours.format.channels));
  weights.restore(*setup.model);
  notify(fmt::format("Weights: {}{}", weights.source,
                     keeps_head ? "" : fmt::format(", with a new head for {} classes", ours.classes.size())));
}

}  // namespace

Setup set_up(config::Run& run, const Checkpoint* continued, const Notify& notify, Wording wording, Device device,
             int ranks) {
  std::optional<Checkpoint> first;
  if (continued == nullptr && !run.init().empty()) first = Checkpoint::load(run.init());
  const Checkpoint* weights = first ? &*first : continued;
  const ModelCard theirs = weights != nullptr ? card_of(*weights) : ModelCard();
  if (weights != nullptr) {
    require(!run.has_model() || run.model() == theirs.model, "{}: it holds a {}, and the model is {}", weights->source,
            theirs.model, run.model());
    run.set_model(theirs.model);
  }

  require(!run.has_model() || model_entry(run.model()).context == 0,
          "{} is a language model, and takes no images; examples/gpt2.cc trains one on text", run.model());
  Setup setup{load_data(run, notify)};
  resolve_config(run, setup.data, ranks);
  ModelCard& card = setup.card = card_for(run, setup.data);
  if (weights != nullptr) card.small_images = theirs.small_images;
  if (card.format.channels == theirs.format.channels) card.statistics = theirs.statistics;
  if (continued != nullptr) {
    require(card.classes == theirs.classes, "{}: its {} classes are not the {} of {}; to train on other data, use {}",
            continued->source, theirs.classes.size(), card.classes.size(), data_name(run), name_of_init(wording));
    require(card.format == theirs.format,
            "{}: it was trained on images of {}x{}x{}, and these are {}x{}x{} or framed otherwise; use {}",
            continued->source, theirs.format.width, theirs.format.height, theirs.format.channels, card.format.width,
            card.format.height, card.format.channels, name_of_init(wording));
  }
  setup.model = make_model(run, card, device);
  if (first) load_first_weights(*std::move(first), theirs, setup, notify);
  return setup;
}

}  // namespace mezzo
