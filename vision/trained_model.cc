#include "mezzo/vision/trained_model.h"

#include <algorithm>
#include <span>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/framework/train/recovery.h"
#include "mezzo/ops/softmax/softmax.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/resume.h"

namespace mezzo {
namespace {

// Timing kernels would take longer than one pass.
constexpr ExecutionOptions kByRule = {.deterministic = true};

Dataset load_unseen(const config::Run& run, const std::string& trained_on, const Notify& notify) {
  DatasetOptions options = data_options(run, notify);
  options.image_size = 0;
  if (run.data().empty()) return sample_dataset(options);
  std::error_code different;
  if (!std::filesystem::equivalent(run.data(), trained_on, different)) return load_validation(run.data(), options);
  options.notice("The model was trained on this data, so only its validation images count");
  return load_dataset(run.data(), options);
}

// Labels follow the classes' names. Where either side has only numbers, they stay as they are.
void relabel(Dataset& data, const ModelCard& card, const std::string& source) {
  std::map<std::string_view, int32_t> label_of;
  for (const std::string& name : card.classes) label_of.emplace(name, label_of.size());
  const auto is_numbered = [](const std::vector<std::string>& classes) {
    return classes == numbered_classes(classes.size());
  };
  const bool all_known =
      std::ranges::all_of(data.classes, [&](const std::string& name) { return label_of.contains(name); });
  if (!all_known && data.classes.size() == card.classes.size() &&
      (is_numbered(data.classes) || is_numbered(card.classes)))
    return;
  for (int32_t& label : data.validation.labels) {
    const auto found = label_of.find(data.classes[label]);
    require(found != label_of.end(), "{}: the model has no class '{}'", source, data.classes[label]);
    label = found->second;
  }
}

bool holds_a_run(const std::filesystem::path& path) try {
  return Checkpoint::load(path).has_optimizer();
} catch (const InvalidInput&) {
  return false;
}

}  // namespace

TrainedModel::TrainedModel(const std::filesystem::path& checkpoint, const RunConfig& changes, Wording wording)
    : wording_(wording) {
  const Checkpoint weights = Checkpoint::load(checkpoint);
  const config::Run& asked = changes.fields().run;
  card_ = card_of(weights);
  config::Run run;
  run.set_precision(config::Run::fp32);
  if (const std::optional<config::Run> stored = config_of(weights)) {
    run = *stored;
    trained_on_ = run.data();
  }
  run.clear_device();
  run.set_batch_size(64);
  if (asked.has_precision()) run.clear_override();
  if (asked.has_data()) run.clear_skip_bad_files();
  run.MergeFrom(asked);
  require(run.batch_size() >= 1, "batch_size must be 1 or more");
  const Scoped callers_state(random_state(), random_state());
  model_ = make_model(run, card_, Device::parse(run.device()));
  weights.restore(*model_);
  model_->eval();
  config_ = RunConfig({run});
}

Loader TrainedModel::loader_of(ImageSet images) const {
  const int64_t batch_size = std::min<int64_t>(config_.fields().run.batch_size(), images.size());
  return {reformat(std::move(images), card_.format),
          model_->device(),
          {.batch_size = batch_size, .shuffle = false, .statistics = card_.statistics}};
}

Classification TrainedModel::classify(const std::filesystem::path& file) const {
  Classification found;
  classify({file.string()}, [&](const Classification& result) { found = result; });
  return found;
}

void TrainedModel::classify(const std::vector<std::string>& files,
                            const std::function<void(const Classification&)>& use) const {
  if (files.empty()) return;
  const ExecutionScope execution(kByRule);
  const size_t classes = card_.classes.size();
  Loader loader = loader_of({.labels = std::vector<int32_t>(files.size()), .files = files});
  for (size_t done = 0; done < files.size();) {
    const Tensor images = loader.next().images;
    Inference inference;
    try {
      inference = infer(*model_, images, wording_);
    } catch (const Diverged& error) {
      fail<Diverged>("{}{}: {}", files[done], images.size(0) > 1 ? " and its batch" : "", error.what());
    }
    const std::vector<float> probabilities = softmax(inference.outputs).values();
    require(probabilities.size() == images.size(0) * classes, "the model gives {}, and its card has {} classes",
            inference.outputs.shape(), classes);
    for (size_t first = 0; first < probabilities.size() && done < files.size(); first += classes) {
      const auto row = std::span(probabilities).subspan(first, classes);
      const int64_t best = std::ranges::max_element(row) - row.begin();
      use({files[done++], card_.classes[best], best, row[best], {row.begin(), row.end()}, inference.widened});
    }
  }
}

Assessment TrainedModel::assess(const std::function<void(const std::string&)>& on_notice) const {
  const ExecutionScope execution(kByRule);
  const config::Run& run = config_.fields().run;
  require(trained_on_ || run.has_data(), "{}",
          wording_ == Wording::kCommandLine ? "eval needs --data PATH" : "assess() needs the config's data");
  Dataset data = load_unseen(run, trained_on_.value_or(""), on_notice);
  relabel(data, card_, data_name(run));
  Loader loader = loader_of(std::move(data.validation));
  const LossFunction loss = make_loss(run);
  Assessment result{evaluate(*model_, loader, loss), data_name(run), data.skipped};
  if (const std::optional<int64_t> index = result.evaluation.first_bad_batch) {
    loader.seek(*index);
    const Batch batch = loader.next();
    result.blame = find_blame(*model_, [&] { return loss((*model_)(batch.images), batch.labels); });
    if (result.blame) name_sample(*result.blame, *model_, loader, *index);
  }
  return result;
}

void TrainedModel::export_to(const std::filesystem::path& file) const {
  const bool to_onnx = file.extension() == ".onnx";
  require(to_onnx || file.extension() == ".safetensors", "{}: the name must end in .safetensors or .onnx",
          file.string());
  require(!holds_a_run(file), "{}: that is a run's checkpoint, and an export would lose its optimizer", file.string());
  if (to_onnx) {
    const ModelEntry& entry = model_entry(card_.model);
    require(entry.to_onnx != nullptr, "{} has no export to ONNX", entry.name);
    return write_file(file, {entry.to_onnx(*model_, card_)});
  }
  Checkpoint weights(*model_);
  card_.attach_to(weights);
  weights.save(file);
}

}  // namespace mezzo
