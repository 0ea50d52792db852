#include "mezzo/models/pretrained.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/net/hub.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/models/published.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeightsFile = "model.safetensors";

struct Source {
  fs::path weights;
  FileFinder find;
};

Source in_folder(const fs::path& folder, const fs::path& weights) {
  return {weights, [folder](const std::string& name) {
            std::error_code missing;
            return fs::exists(folder / name, missing) ? std::optional(folder / name) : std::nullopt;
          }};
}

std::vector<fs::path> files_ending_in(const fs::path& folder, std::initializer_list<std::string_view> endings) {
  std::vector<fs::path> found;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (std::ranges::count(endings, entry.path().extension().native()) > 0) found.push_back(entry.path());
  }
  std::ranges::sort(found);
  return found;
}

Source locate(const std::string& source, const std::function<void(const std::string&)>& on_notice) {
  if (source.starts_with(kHubPrefix)) {
    const HubModel model(source, on_notice);
    const std::optional<fs::path> weights = model.file(kWeightsFile);
    require(weights.has_value(), "{}: the Hub has no such model, or the model has no {}", source, kWeightsFile);
    return {*weights, [model](const std::string& name) { return model.file(name); }};
  }
  const fs::path path = source;
  if (std::error_code found_by_reading; !fs::is_directory(path, found_by_reading)) {
    // A config.json among several models may be any one's.
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    const bool owns_config = path.filename() == kWeightsFile || files_ending_in(folder, {".safetensors"}).size() == 1;
    return owns_config ? in_folder(folder, path) : Source{path, [](const std::string&) { return std::nullopt; }};
  }
  const std::vector<fs::path> all = files_ending_in(path, {".safetensors"});
  for (const char* name : {kWeightsFile, "best.safetensors", "last.safetensors"}) {
    if (std::ranges::count(all, path / name) > 0) return in_folder(path, path / name);
  }
  const std::vector<fs::path> pickled = files_ending_in(path, {".bin", ".pth", ".pt"});
  require(all.size() == 1, "{}: the folder has no {}{}", source, kWeightsFile,
          all.empty() && !pickled.empty() ? ", only PyTorch's own format. " + how_to_convert(pickled.front()) : "");
  return in_folder(path, all.front());
}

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
  const Source found = locate(source, on_notice);
  PretrainedWeights pretrained{Checkpoint::load(found.weights)};
  if (source.starts_with(kHubPrefix)) pretrained.weights.source = source;
  if (pretrained.weights.metadata.contains(ModelCard::kKey)) {
    pretrained.card = card_of(pretrained.weights);
  } else {
    read_published(pretrained, found.find, notice);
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
