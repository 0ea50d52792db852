#include "mezzo/vision/assessment.h"

#include <algorithm>

#include "mezzo/framework/data/csv.h"
#include "mezzo/framework/data/data_record.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/numerics/trial.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/train/recovery.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/probabilities.h"
#include "mezzo/vision/recipe.h"
#include "mezzo/vision/test_views.h"
#include "mezzo/vision/trained_model.h"

namespace mezzo {
namespace {

// Labels follow the classes' names. Where there are as many classes and the names say nothing, they go by their order.
void relabel(Dataset& data, const ModelCard& card, const std::string& source, const Notify& notify) {
  std::map<std::string_view, int32_t> label_of;
  for (int32_t i = 0; i < std::ssize(card.classes); ++i) label_of.emplace(card.classes[i], i);
  const auto is_numbered = [](const std::vector<std::string>& classes) {
    return classes == numbered_classes(classes.size());
  };
  const auto is_synset = [](const std::string& name) {
    return name.size() == 9 && name[0] == 'n' && name.find_first_not_of("0123456789", 1) == std::string::npos;
  };
  const bool all_known =
      std::ranges::all_of(data.classes, [&](const std::string& name) { return label_of.contains(name); });
  if (data.classes == card.classes) return;
  if (!all_known && data.classes.size() == card.classes.size() &&
      (is_numbered(data.classes) || is_numbered(card.classes) || std::ranges::all_of(data.classes, is_synset)))
    return notify("The classes have other names than the model's, so they are matched by their order");
  const auto translate = [&](int32_t& label) {
    const auto found = label_of.find(data.classes[label]);
    require(found != label_of.end(), "{}: the model has no class '{}'", source, data.classes[label]);
    label = found->second;
  };
  ImageSet& images = data.validation;
  if (!images.is_multi_label()) std::ranges::for_each(images.labels, translate);
  for (std::vector<int32_t>& set : images.label_sets.sets) std::ranges::for_each(set, translate);
  if (images.is_multi_label()) images.label_sets.classes = std::ssize(card.classes);
}

// With none left, the training images were asked for on purpose.
void keep_unseen(ImageSet& images, const DataRecord& record, const Notify& notify) {
  if (const std::string relabelled = record.other_labels_in({&images}); !relabelled.empty())
    notify("Changed since training: " + relabelled);
  ImageSet unseen = subset(images, [&](int64_t i) { return !record.was_only_trained_on(images.fingerprints[i]); });
  const int64_t held_out =
      std::ranges::count_if(unseen.fingerprints, [&](uint64_t each) { return record.was_held_out(each); });
  const int64_t seen = images.size() - unseen.size();
  if (unseen.size() == 0)
    return notify(
        fmt::format("Warning: the model was trained on all these {} images, which flatters the accuracy", seen));
  if (seen > 0)
    notify(fmt::format("The model was trained on {} of these images, so only the other {} count", seen, unseen.size()));
  if (held_out > 0 && held_out < unseen.size())
    notify(fmt::format("Of these images the run held out {}, and {} are new or changed", held_out,
                       unseen.size() - held_out));
  images = std::move(unseen);
}

Verdict verdict_on(std::span<const float> logits, std::vector<int32_t> truth, bool multi_label) {
  const std::vector<float> probabilities = probabilities_of(logits, multi_label);
  Verdict verdict{.telling = static_cast<int32_t>(std::ranges::max_element(logits) - logits.begin())};
  float furthest = -1;
  for (int32_t i = 0; multi_label && i < std::ssize(logits); ++i) {
    if (logits[i] > 0) verdict.guesses.push_back(i);
    const float error = std::abs(probabilities[i] - static_cast<float>(std::ranges::count(truth, i)));
    if (error > furthest) std::tie(furthest, verdict.telling) = std::pair(error, i);
  }
  verdict.guesses.shrink_to_fit();
  const bool has_nan = std::ranges::any_of(logits, [](float x) { return std::isnan(x); });
  if (!multi_label && !has_nan) verdict.guesses = {verdict.telling};
  std::ranges::sort(truth);
  verdict.is_right = verdict.guesses == truth && !has_nan;
  verdict.probability = probabilities[verdict.telling];
  return verdict;
}

}  // namespace

std::string Assessment::name_of(int64_t image) const {
  return images.streams() ? printable(images.files[image]) : fmt::format("image {}", image);
}

std::vector<std::vector<int64_t>> Assessment::confusion() const {
  if (images.is_multi_label() || classes.size() > 5000) return {};
  std::vector counts(classes.size(), std::vector<int64_t>(classes.size()));
  for (int64_t i = 0; i < images.size(); ++i) {
    for (const int32_t guess : verdicts[i].guesses) ++counts[images.labels[i]][guess];
  }
  return counts;
}

std::string Assessment::csv() const {
  const auto names = [&](const std::vector<int32_t>& labels) {
    std::string joined;
    for (const int32_t label : labels) joined += (joined.empty() ? "" : ";") + classes[label];
    return csv_text(joined);
  };
  std::string table =
      images.is_multi_label() ? "file,label,prediction,correct\n" : "file,label,prediction,probability,correct\n";
  for (int64_t i = 0; i < images.size(); ++i) {
    table += fmt::format(
        "{},{},{},{}{:d}\n", csv_text(name_of(i)), names(images.classes_of(i)), names(verdicts[i].guesses),
        images.is_multi_label() ? "" : fmt::format("{:.6g},", verdicts[i].probability), verdicts[i].is_right);
  }
  return table;
}

// A checkpoint of format version 1 knows its data by the path alone.
Dataset TrainedModel::load_unseen(std::optional<DataPart> part) const {
  const config::Run& run = config_.fields().run;
  DatasetOptions options = data_options(run, notice_, card_.format.resizing);
  options.image_size = options.image_width = 0;
  options.classes = card_.classes;
  options.part = part;
  if (run.data().empty()) return sample_dataset(options);
  std::error_code different;
  if (card_.record || part == DataPart::kTest ||
      !std::filesystem::equivalent(run.data(), trained_on_.value_or(""), different))
    return load_validation(run.data(), options);
  options.notice("The model was trained on this data, so only its validation images count");
  options.format = card_.format;
  return load_dataset(run.data(), options);
}

Assessment TrainedModel::assess(const AssessOptions& options) const {
  const ExecutionScope execution(kByRule);
  const config::Run& run = config_.fields().run;
  require_head();
  require(trained_on_ || run.has_data(), "{}",
          wording_ == Wording::kCommandLine ? "eval needs --data PATH" : "assess() needs the config's data");
  Dataset data = load_unseen(options.part);
  require(data.validation.is_multi_label() == card_.multi_label,
          "{}: its images have several labels, and the model gives one", data_name(run));
  relabel(data, card_, data_name(run), notice_);
  if (card_.record) keep_unseen(data.validation, *card_.record, notice_);

  Assessment result{
      .data = data_name(run), .skipped = data.skipped, .classes = card_.classes, .images = std::move(data.validation)};
  result.verdicts.resize(result.images.size());
  Loader loader = loader_of(result.images);
  const LossFunction loss = make_loss(run, *model_);
  const size_t classes = card_.classes.size();
  const auto note_verdicts = [&](int64_t batch, const std::vector<float>& logits) {
    for (int64_t row = 0; row < loader.rows_in(batch); ++row) {
      const int64_t image = batch * run.batch_size() + row;
      require(logits.size() >= (row + 1) * classes, "the model has fewer outputs than its card's {} classes", classes);
      result.verdicts[image] = verdict_on(std::span(logits).subspan(row * classes, classes),
                                          result.images.classes_of(image), card_.multi_label);
    }
  };
  if (options.mirrors && !card_.mirrors)
    notice_("The model tells images from their mirror images, so those are left out");
  const config::Views::Kind views =
      options.mirrors && card_.mirrors ? std::max(run.tta(), config::Views::mirror) : run.tta();
  result.evaluation = evaluate(*model_, loader, loss, {}, note_verdicts, averaged_over(views));
  if (const std::optional<int64_t> index = result.evaluation.first_bad_batch) {
    loader.seek(*index);
    const Batch batch = loader.next();
    const LossOfBatch loss_of = [&](const Batch& rows) { return loss((*model_)(rows.images), rows.labels); };
    result.blame = find_blame(*model_, [&] { return loss_of(batch); });
    StepModels models = StepModels::of(*model_, "assess");
    if (result.blame) name_sample(*result.blame, models, loss_of, loader, *index);
  }
  return result;
}

}  // namespace mezzo
