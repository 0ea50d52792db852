#include "mezzo/python/binding/imported_trainer.h"

#include <algorithm>
#include <ranges>

#include "mezzo/framework/io/base_weights.h"
#include "mezzo/framework/io/run_state.h"
#include "mezzo/models/onnx/source.h"

namespace mezzo {
namespace {

// Messages name that, and not its temporary file.
OnnxSource exported_source(const std::string& file) { return OnnxSource::of(read_onnx(file), "the exported model"); }

std::string moment_name(size_t which, const std::string& parameter) {
  return fmt::format("{}moment{}/{}", kRunPrefix, which + 1, parameter);
}

std::string count_name(const std::string& parameter) { return fmt::format("{}updates/{}", kRunPrefix, parameter); }

// As the file has it, with no copy.
Tensor take_floats(StoredTensor& stored) {
  const auto bytes = std::make_shared<std::vector<uint8_t>>(std::move(stored.bytes));
  return Tensor::wrap(bytes->data(), stored.shape, DType::kFloat32, Device::cpu(), bytes);
}

}  // namespace

ImportedTrainer::ImportedTrainer(const std::string& file, Options options, const Group& group)
    : options_(std::move(options)), group_(group), model_(exported_source(file), {.channels_first = false}) {
  manual_seed(options_.seed);
  if (options_.lora) add_lora(model_, *options_.lora);
  model_.to(options_.device == "auto" ? group.device() : Device::parse(options_.device),
            parse_precision(options_.precision));
  for (const std::string& layer : options_.fp32_layers) model_.layer(layer).set_precision(Precision::kFp32);
}

void ImportedTrainer::add_graph(const std::string& file, size_t number, const std::set<std::string>& trained) {
  const auto [place, strangers] = model_.add_graph(exported_source(file));
  for (const std::string& name : strangers)
    require(!trained.contains(name), "this batch uses {}, which the first step's did not, so it cannot train", name);
  graphs_[number] = place;
}

bool ImportedTrainer::is_among(const std::string& parameter, const std::set<std::string>& names) const {
  const size_t factor = std::min(parameter.find("lora_A.weight"), parameter.find("lora_B.weight"));
  return names.contains(options_.lora && factor != std::string::npos ? parameter.substr(0, factor) + "weight"
                                                                     : parameter);
}

void ImportedTrainer::make_optimizer(const std::vector<UserGroup>& given, const std::map<std::string, Moments>& state) {
  const std::vector<NamedTensor> parameters = model_.parameters();
  std::vector<ParameterGroup> groups;
  for (size_t i = 0; i < given.size(); ++i) {
    const ParameterFilter takes = [&, i](const NamedTensor& parameter) {
      return is_among(parameter.name, given[i].parameters);
    };
    if (std::ranges::none_of(parameters, takes)) continue;
    const std::string& rule = given[i].rule;
    groups.push_back({takes, rule == "adamw"  ? adamw_rule()
                             : rule == "adam" ? adam_rule()
                                              : sgd_rule(0, rule == "nesterov")});
    groups_in_use_.push_back(i);
  }
  require(!groups.empty(), "the loss depends on none of the optimizer's parameters");
  optimizer_ = std::make_unique<Optimizer>(model_, groups, OptimizerOptions{options_.clip_norm});
  if (!state.empty()) {
    optimizer_->restore(
        {.steps = std::ranges::max(std::views::values(state) | std::views::transform(&Moments::updates))},
        optimizer_->scaler());
    Checkpoint checkpoint(model_, *optimizer_);
    for (const auto& [name, moments] : state) {
      if (!checkpoint.tensors.contains(count_name(name))) continue;
      checkpoint.tensors[count_name(name)] = stored_count(moments.updates);
      for (size_t which = 0; const Tensor& values : moments.values) {
        StoredTensor& stored = checkpoint.tensors[moment_name(which++, name)] = {"F32", values.shape(),
                                                                                 std::vector<uint8_t>(values.bytes())};
        values.read_bytes(stored.bytes.data());
      }
    }
    checkpoint.restore(model_, *optimizer_);
  }
  optimizer_->distribute(group_);
  start_steps();
}

// A batch's names say which graph it is for.
void ImportedTrainer::start_steps() {
  const LossOfBatch loss = [this](const Batch& batch) {
    const auto tensors = std::views::values(batch.named);
    return cast(model_.run_graph(std::stoul(batch.named.begin()->first), {tensors.begin(), tensors.end()}).front(),
                DType::kFloat32);
  };
  steps_ = std::make_unique<FedSteps>(
      *optimizer_, loss,
      HealingOptions{.accumulate = options_.accumulate,
                     .wording = Wording::kPython,
                     .on_healing = [this](const Healing& healing) { messages_.emplace_back(true, healing.message()); },
                     .on_skips = [this](const Skips& skips) { note_skips(skips); }});
}

// One with no blame is the loss scale finding its level.
void ImportedTrainer::note_skips(const Skips& skips) {
  const std::string earlier = skips.count > 1 ? fmt::format(", as were {} before it", skips.count - 1) : "";
  const std::string cause =
      skips.blame ? skips.blame->message(Wording::kPython)
                  : fmt::format("a gradient overflowed, and the loss scale is now {:g}", skips.loss_scale);
  messages_.emplace_back(skips.blame.has_value(),
                         fmt::format("step {} was skipped{}: {}", skips.last_step, earlier, cause));
}

void ImportedTrainer::set_roles(const std::set<std::string>& frozen, const std::set<std::string>& evaluating) {
  status();
  const std::vector<NamedTensor> parameters = model_.parameters();
  for (const auto& [name, parameter] : parameters) model_.set_frozen(parameter, frozen.contains(name));
  model_.visit([&](Module& layer) { layer.train(!evaluating.contains(layer.path())); });
}

void ImportedTrainer::step(size_t graph, const std::vector<Tensor>& batch, const std::vector<GroupSettings>& settings,
                           CUstream_st* stream) {
  std::map<std::string, Tensor> named;
  for (size_t i = 0; i < batch.size(); ++i) named[fmt::format("{}/{:06}", graphs_.at(graph), i)] = batch[i];
  std::vector<GroupSettings> in_use;
  std::ranges::transform(groups_in_use_, std::back_inserter(in_use), [&](size_t group) { return settings.at(group); });
  steps_->feed(named, in_use, stream);
}

std::vector<Tensor> ImportedTrainer::infer(size_t graph, const std::vector<Tensor>& batch, CUstream_st* stream) {
  status();
  const StreamScope in_order(model_.device(), stream);
  std::vector<Tensor> inputs;
  std::ranges::transform(batch, std::back_inserter(inputs),
                         [&](const Tensor& x) { return x.to(model_.device()).clone(); });
  std::vector<Tensor> outputs =
      infer_all(model_, [&] { return model_.run_graph(graphs_.at(graph), inputs); }, Wording::kPython);
  for (Tensor& output : outputs)
    output =
        output.to(is_floating(output.dtype()) ? DType::kFloat32 : output.dtype()).to(Device::cpu()).detach().clone();
  return outputs;
}

StepStatus ImportedTrainer::status() { return steps_ ? steps_->finish() : StepStatus(); }

std::map<std::string, Tensor> ImportedTrainer::weights() {
  status();
  Checkpoint merged = merged_weights(model_);
  std::map<std::string, Tensor> all;
  for (auto& [name, stored] : merged.tensors) {
    if (stored.dtype == "F32") all[name] = take_floats(stored);
  }
  return all;
}

std::map<std::string, ImportedTrainer::Moments> ImportedTrainer::moments() {
  std::map<std::string, Moments> all;
  if (status().updates() == 0) return all;
  Checkpoint checkpoint(model_, *optimizer_);
  const std::vector<int64_t> counts = read_updates(*optimizer_, checkpoint);
  for (size_t slot = 0; const auto& [name, parameter] : model_.parameters()) {
    const int64_t updates = counts[slot++];
    for (size_t which = 0; updates > 0 && checkpoint.tensors.contains(moment_name(which, name)); ++which)
      all.try_emplace(name, updates)
          .first->second.values.push_back(take_floats(checkpoint.tensors[moment_name(which, name)]));
  }
  return all;
}

void ImportedTrainer::save(const std::string& file) {
  require(steps_ != nullptr, "save: there has been no step yet");
  require(steps_->waiting() == 0, "save: a step has only {} of its {} batches", steps_->waiting(), options_.accumulate);
  status();
  group_.together([&] {
    if (group_.rank() == 0) Checkpoint(model_, *optimizer_).save(file);
  });
}

void ImportedTrainer::save_adapters(const std::string& folder) {
  status();
  group_.together([&] {
    if (group_.rank() == 0) save_lora(model_, folder);
  });
}

void ImportedTrainer::restore(const Checkpoint& checkpoint) {
  if (!optimizer_) {
    check_base(model_, checkpoint);
    const RestoreReport report = checkpoint.restore_matching(model_);
    require(report.missing.size() < model_.parameters().size() && report.mismatched.empty(),
            "{}: it is of another model", checkpoint.source);
    return;
  }
  status();
  checkpoint.restore(model_, *optimizer_);
  steps_ = nullptr;
  start_steps();
}

}  // namespace mezzo
