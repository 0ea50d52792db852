#include "mezzo/vision/trained_model.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <span>

#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/run/stored_record.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/random.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/probabilities.h"
#include "mezzo/vision/resume.h"

namespace mezzo {

std::vector<int64_t> Classification::top(int64_t count) const {
  std::vector<int64_t> order(probabilities.size());
  std::iota(order.begin(), order.end(), 0);
  const auto end = order.begin() + std::clamp<int64_t>(count, 0, std::ssize(order));
  std::ranges::partial_sort(order, end, {}, [&](int64_t i) { return std::pair(-probabilities[i], i); });
  return {order.begin(), end};
}

TrainedModel::TrainedModel(const std::filesystem::path& source, const RunConfig& changes, Wording wording,
                           std::function<void(const std::string&)> on_notice)
    : wording_(wording), notice_(on_notice ? std::move(on_notice) : [](const std::string&) {}) {
  const PretrainedWeights pretrained = load_for_use(source, notice_);
  const config::Run& asked = changes.fields().run;
  const Device device = Device::parse(asked.device());
  source_ = pretrained.weights.source;
  card_ = pretrained.card;

  config::Run run;
  const bool has_config_json =
      pretrained.states_preprocessing && !pretrained.weights.metadata.contains(ModelCard::kKey);
  run.set_precision(has_config_json && device.is_cuda() ? config::Run::fp16 : config::Run::fp32);
  if (const std::optional<config::Run> stored = config_of(pretrained.weights)) {
    run = *stored;
    trained_on_ = run.data();
  }
  run.clear_freeze();
  run.clear_recompute();
  run.set_multi_label(card_.multi_label);
  run.set_batch_size(device.is_cuda() ? 128 : 64);
  if (asked.has_precision()) run.clear_override();
  if (asked.has_data()) run.clear_skip_bad_files();
  // Another table has its labels under the same name, but need have no split.
  std::error_code different;
  if (asked.has_data() && !std::filesystem::equivalent(asked.data(), run.data(), different)) {
    if (run.split_column() != kNoColumn) run.clear_split_column();
    run.clear_file_column();
    run.set_group_column(kNoColumn);
    if (!is_named_as_table(asked.data())) run.clear_label_column();
  }
  run = overridden(run, asked);
  run.set_model(card_.model);
  card_.statistics = with_given_statistics(card_.statistics, asked);
  warn_of_guessed_statistics(pretrained, asked, notice_);
  require(run.batch_size() >= 1, "batch_size must be 1 or more");
  set_image_size(card_, asked);

  ModelCard with_head = card_;
  if (card_.classes.empty()) with_head.classes = {""};
  const Scoped callers_state(random_state(), random_state());
  model_ = make_model(run, with_head, device, true);
  pretrained.restore(*model_, with_head);
  model_->eval();
  config_ = RunConfig({run});
}

void TrainedModel::require_head() const {
  require(!card_.classes.empty(), "{}: these weights have no head, and so no classes; {}", source_,
          wording_ == Wording::kCommandLine ? "train one with --init, or take predict's --features"
                                            : "train one, or ask classify() for features");
}

Loader TrainedModel::loader_of(ImageSet images, const decltype(LoaderOptions::on_unreadable)& on_unreadable) const {
  const int64_t batch_size = std::min<int64_t>(config_.fields().run.batch_size(), images.size());
  return {reformat(std::move(images), card_.format),
          model_->device(),
          {.batch_size = batch_size, .shuffle = false, .statistics = card_.statistics, .on_unreadable = on_unreadable}};
}

Classification TrainedModel::classify(const std::filesystem::path& file) const {
  Classification found;
  classify({file.string()}, [&](const Classification& result) { found = result; });
  return found;
}

void TrainedModel::classify(const std::vector<std::string>& files,
                            const std::function<void(const Classification&)>& use,
                            const ClassifyOptions& options) const {
  const std::string head = head_of(*model_, card_.model);
  if (!options.features) require_head();
  require(!options.features || !head.empty(), "{} names no head, so it has no features", card_.model);
  if (files.empty()) return;
  const ExecutionScope execution(kByRule);
  std::mutex mutex;
  std::map<int64_t, std::string> causes;
  Loader loader = loader_of({.labels = std::vector<int32_t>(files.size()), .files = files},
                            [&](int64_t image, const std::string& cause) {
                              const std::scoped_lock lock(mutex);
                              causes[image] = cause;
                            });
  const auto cause_of = [&](int64_t image) {
    const std::scoped_lock lock(mutex);
    return causes.extract(image);
  };
  Tensor read_by_head;
  const Module::HookHandle hook =
      options.features ? model_->layer(head).on_input([&](const Tensor& x) { return read_by_head = x; }) : nullptr;

  const auto classes = std::ssize(card_.classes);
  for (int64_t done = 0; done < std::ssize(files);) {
    const Tensor images = loader.next().images;
    Inference inference;
    try {
      inference = infer(*model_, images, wording_);
    } catch (const Diverged& error) {
      fail<Diverged>("{}{}: {}", files[done], images.size(0) > 1 ? " and its batch" : "", error.what());
    }
    const std::vector<float> logits = inference.outputs.values();
    const std::vector<float> features = options.features ? read_by_head.values() : std::vector<float>();
    const int64_t width = std::ssize(features) / images.size(0);
    require(classes == 0 || std::ssize(logits) == images.size(0) * classes,
            "the model gives {}, and its card has {} classes", inference.outputs.shape(), classes);
    for (int64_t row = 0; row < images.size(0) && done < std::ssize(files); ++row, ++done) {
      if (const auto cause = cause_of(done)) {
        options.on_unreadable ? options.on_unreadable(cause.mapped()) : throw InvalidInput(cause.mapped());
        continue;
      }
      Classification result{
          .file = files[done],
          .probabilities = probabilities_of(std::span(logits).subspan(row * classes, classes), card_.multi_label),
          .widened = inference.widened,
          .features = {features.begin() + row * width, features.begin() + (row + 1) * width}};
      if (classes > 0) {
        result.index = std::ranges::max_element(result.probabilities) - result.probabilities.begin();
        result.name = card_.classes[result.index];
        result.probability = result.probabilities[result.index];
      }
      use(result);
    }
  }
}

}  // namespace mezzo
