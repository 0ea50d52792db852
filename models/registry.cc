#include "mezzo/models/registry.h"

#include <algorithm>
#include <list>
#include <mutex>
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/onnx/classifier.h"

namespace mezzo {
namespace {

std::list<ModelEntry> own_entries() {
  std::list<ModelEntry> all;
  for (const auto family : {resnet_entries, vit_entries, convnext_entries, efficientnet_entries, mobilenet_entries,
                            cifarnet_entries, gpt2_entries, llama_entries})
    all.splice(all.end(), family());
  return all;
}

// Entries stay where they are, so references to them last.
struct Registry {
  std::mutex mutex;
  std::list<ModelEntry> entries = own_entries();
};

Registry& registry() {
  static Registry all;
  return all;
}

}  // namespace

void register_model(ModelEntry entry) {
  require(!entry.name.empty() && entry.build, "register_model: a model needs a name and a function that builds it");
  auto& [mutex, entries] = registry();
  const std::scoped_lock lock(mutex);
  require(std::ranges::count(entries, entry.name, &ModelEntry::name) == 0,
          "register_model: there is another model named '{}'", entry.name);
  entries.push_back(std::move(entry));
}

std::vector<std::string> model_names() {
  auto& [mutex, entries] = registry();
  const std::scoped_lock lock(mutex);
  std::vector<std::string> names;
  for (const ModelEntry& entry : entries) names.push_back(entry.name);
  return names;
}

const ModelEntry& model_entry(std::string_view name) {
  static const ModelEntry kOfFiles{
      .name = "FILE.onnx",
      .build = [](const ModelCard& card) { return std::make_unique<OnnxClassifier>(card); },
      .benchmark = {224, 128},
      .wants_adamw = true,
      .fine_tuning_lr = [](const ModelCard&) { return 1e-4F; }};
  if (is_onnx_file(name)) return kOfFiles;
  {
    auto& [mutex, entries] = registry();
    const std::scoped_lock lock(mutex);
    if (const auto found = std::ranges::find(entries, name, &ModelEntry::name); found != entries.end()) return *found;
  }
  fail("model: '{}' is not a model; use an ONNX file, or {}", name, fmt::join(model_names(), ", "));
}

std::string head_of(const Module& model, std::string_view name) {
  const auto* imported = dynamic_cast<const OnnxClassifier*>(&model);
  return imported != nullptr ? imported->head() : model_entry(name).head;
}

std::unique_ptr<Module> build_blank(const ModelCard& card) {
  const Scoped blank(thread_context().draws_zeros, true);
  return model_entry(card.model).build(card);
}

std::string default_model(bool small_images, bool briefly) {
  return briefly ? "resnet8" : small_images ? "resnet20" : "resnet18";
}

ModelCard card_of(const Checkpoint& checkpoint) {
  std::vector<std::string> names = model_names();
  std::optional<ModelCard> stored = ModelCard::stored_in(checkpoint);
  if (stored && stored->graph && is_onnx_file(stored->model)) return *stored;
  // Format version 1 leaves it to the weights to say which stem they have.
  const bool is_whole = stored && checkpoint.metadata.at(ModelCard::kKey).find("\"small_images\"") != std::string::npos;
  if (stored && std::ranges::count(names, stored->model) > 0 && (is_whole || !model_entry(stored->model).recognize))
    return *stored;
  for (const std::string& name : names) {
    const ModelEntry& entry = model_entry(name);
    const std::optional<ModelCard> found = entry.recognize ? entry.recognize(checkpoint) : std::nullopt;
    if (!found) continue;
    if (!stored) return *found;
    require(stored->classes.size() == found->classes.size(), "{}: it has {} class names for {} outputs",
            checkpoint.source, stored->classes.size(), found->classes.size());
    // The weights themselves say which network they fit.
    stored->model = found->model;
    stored->small_images = found->small_images;
    stored->format.channels = found->format.channels;
    return *stored;
  }
  if (stored)
    fail("{}: it holds a network of its own program, which must name it in its card and call register_model()",
         checkpoint.source);
  std::erase_if(names, [](const std::string& name) { return !model_entry(name).recognize; });
  fail("{}: these are not the weights of {}, under timm's or transformers' names", checkpoint.source,
       fmt::join(names, ", "));
}

}  // namespace mezzo
