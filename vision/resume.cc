#include "mezzo/vision/resume.h"

#include <google/protobuf/text_format.h>

#include <map>
#include <set>

#include "mezzo/framework/io/run_state.h"
#include "mezzo/framework/run/stored_record.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/vision/config_file.h"

namespace mezzo {
namespace {

namespace protobuf = google::protobuf;

constexpr const char* kConfigKey = "mezzo.config";
constexpr const char* kRanksKey = "mezzo.ranks";
constexpr const char* kImagesKey = "mezzo.training_images";

// Each field's value as text, under its dotted name.
void flatten(const protobuf::Message& message, const std::string& prefix, std::map<std::string, std::string>& into) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  protobuf::TextFormat::Printer printer;
  printer.SetSingleLineMode(true);
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const protobuf::FieldDescriptor* field = message.GetDescriptor()->field(i);
    const std::string name = prefix + std::string(field->name());
    if (field->is_repeated()) {
      std::vector<std::string> values(reflection.FieldSize(message, field));
      for (int k = 0; k < std::ssize(values); ++k) printer.PrintFieldValueToString(message, field, k, &values[k]);
      into[name] = fmt::format("[{}]", fmt::join(values, ", "));
    } else if (field->message_type() != nullptr) {
      flatten(reflection.GetMessage(message, field), name + ".", into);
    } else {
      printer.PrintFieldValueToString(message, field, -1, &into[name]);
    }
  }
}

std::map<std::string, std::string> fields_of(const config::Run& run) {
  std::map<std::string, std::string> fields;
  flatten(spelled_out(run), "", fields);
  return fields;
}

}  // namespace

std::map<std::string, std::string> metadata_of(const config::Run& run, const Dataset& data, int ranks) {
  std::map<std::string, std::string> metadata = {{kConfigKey, config_text(run)},
                                                 {kImagesKey, std::to_string(data.train.size())}};
  if (ranks > 1) metadata[kRanksKey] = std::to_string(ranks);
  return metadata;
}

std::optional<config::Run> config_of(const Checkpoint& checkpoint) {
  if (!checkpoint.metadata.contains(kConfigKey)) return std::nullopt;
  config::Run run = parse_config(checkpoint.metadata.at(kConfigKey), checkpoint.source + ", config");
  // Up to format version 2, every run did this.
  if (!run.has_fit()) {
    run.set_fit(config::Fit::crop);
    run.set_mirror(config::Mirror::on);
    run.set_group_column(kNoColumn);
  }
  return run;
}

PretrainedWeights load_for_use(const std::string& source, const Notify& notify) {
  PretrainedWeights pretrained = PretrainedWeights::load(source, notify);
  auto& tensors = pretrained.weights.tensors;
  const std::optional<config::Run> run = config_of(pretrained.weights);
  for (auto& [name, tensor] : tensors) {
    const auto average = tensors.find(fmt::format("{}average/{}", kRunPrefix, name));
    if (average != tensors.end() && run && run->ema() > 0) tensor = average->second;
  }
  return pretrained;
}

void set_image_size(ModelCard& card, const config::Run& asked) {
  const auto [height, width] = image_size_of(asked);
  require(std::max(height, width) <= 4096, "the image size must be at most 4096, not {}", std::max(height, width));
  if (height > 0) std::tie(card.format.height, card.format.width) = std::pair(height, width);
}

void warn_of_guessed_statistics(const PretrainedWeights& pretrained, const config::Run& run, const Notify& notify) {
  if (is_onnx_file(pretrained.weights.source) && !pretrained.states_preprocessing &&
      (run.mean().empty() || run.deviation().empty()))
    notify(
        fmt::format("{} does not say how its images are normalised, so they are as ImageNet's. --mean and --deviation, "
                    "or a config.json beside it, change that",
                    pretrained.weights.source));
}

void require_same_config(const config::Run& run, const Group& group) {
  static const std::set<std::string> kOwn = {"data", "device", "init", "inject"};
  for (const auto& [name, value] : fields_of(run)) {
    if (!kOwn.contains(name)) group.require_alike(fmt::format("{} {}", name, value));
  }
}

config::Run continued_config(const Checkpoint& checkpoint, const config::Run& asked, Wording wording) {
  const std::optional<config::Run> stored = config_of(checkpoint);
  require(stored && checkpoint.has_optimizer() && checkpoint.metadata.contains(kImagesKey),
          "{}: it is no checkpoint of mezzo train; to start from its weights, use {}", checkpoint.source,
          name_of_init(wording));
  config::Run run = *stored;
  run.clear_device();
  run.clear_inject();
  if (asked.override_size() > 0) run.clear_override();
  if (asked.optimizer().group_size() > 0) run.mutable_optimizer()->clear_group();
  // These were worked out from what is now given anew.
  if (asked.has_epochs() && asked.epochs() != run.epochs()) run.clear_max_steps();
  if (asked.has_max_steps() && asked.max_steps() != stored->max_steps()) run.clear_epochs();
  if (asked.has_precision() && asked.precision() != run.precision()) run.mutable_loss_scale()->clear_mode();
  if (asked.optimizer().has_lr() && run.optimizer().has_head_lr() && run.optimizer().lr() > 0)
    run.mutable_optimizer()->set_head_lr(run.optimizer().head_lr() * (asked.optimizer().lr() / run.optimizer().lr()));
  run = overridden(run, asked);
  if (run.fit() == config::Fit::auto_) run.set_fit(stored->fit());
  if (run.mirror() == config::Mirror::auto_) run.set_mirror(stored->mirror());
  check_config(run);
  return run;
}

std::string check_continuation(const Checkpoint& checkpoint, const config::Run& run, const Dataset& data,
                               Wording wording) {
  static const std::set<std::string> kFixed = {"accumulate", "batch_size",   "multi_label", "optimizer.kind",
                                               "seed",       "group_column", "split_column"};
  const std::map<std::string, std::string> before = fields_of(config_of(checkpoint).value());
  std::vector<std::string> changes;
  for (const auto& [name, value] : fields_of(run)) {
    if (value == before.at(name)) continue;
    require(!kFixed.contains(name), "{}: its {} is {}, not {}; to change that, start a new run with {}",
            checkpoint.source, name, before.at(name), value, name_of_init(wording));
    changes.push_back(fmt::format("{} from {} to {}", name, before.at(name), value));
  }

  const config::Run earlier = config_of(checkpoint).value();
  require((earlier.ema() > 0) == (run.ema() > 0), "{}: its ema is {}; to turn that on or off, start a new run with {}",
          checkpoint.source, earlier.ema(), name_of_init(wording));

  // Removing a file that stopped the run must not cost the run.
  const int64_t images = std::strtoll(checkpoint.metadata.at(kImagesKey).c_str(), nullptr, 10);
  constexpr int64_t kMaxChangePercent = 1;
  require(std::abs(data.train.size() - images) <= std::max<int64_t>(images * kMaxChangePercent / 100, 1),
          "{}: it was trained on {} images, and {} has {}; to train on other data, use {}", checkpoint.source, images,
          data_name(run), data.train.size(), name_of_init(wording));
  if (data.train.size() != images)
    changes.push_back(fmt::format("training images from {} to {}", images, data.train.size()));
  if (const std::shared_ptr<const DataRecord> record = record_in(checkpoint)) {
    for (const std::string& change : record->changes_in(data)) changes.push_back(change);
  }
  return fmt::to_string(fmt::join(changes, "; "));
}

int ranks_of(const Checkpoint& checkpoint) {
  if (!checkpoint.metadata.contains(kRanksKey)) return 1;
  const int64_t ranks = std::strtoll(checkpoint.metadata.at(kRanksKey).c_str(), nullptr, 10);
  require(ranks >= 1 && ranks <= 1 << 20, "{}: its number of ranks is impossible", checkpoint.source);
  return static_cast<int>(ranks);
}

// The schedule, the rate and the place in the data all rest on that number.
void keep_images_per_step(TrainOptions& options, int first_ranks, const Notify& notify) {
  const int ranks = options.group.size();
  if (ranks == first_ranks) return;
  const int64_t planned = options.batch_size * options.accumulate * first_ranks;
  const int64_t each = std::max<int64_t>(planned / ranks, 1);
  options.accumulate = ceil_div(each, options.batch_size);
  options.batch_size = each / options.accumulate;
  notify(fmt::format(
      "The run began on {} rank{} with {} images a step. Each of {} now takes {} batch{} of {}, which makes {}",
      first_ranks, first_ranks == 1 ? "" : "s", planned, ranks, options.accumulate, options.accumulate == 1 ? "" : "es",
      options.batch_size, options.batch_size * options.accumulate * ranks));
}

}  // namespace mezzo
