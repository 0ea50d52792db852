#include "mezzo/framework/io/run_state.h"

#include <cstring>
#include <span>

#include "mezzo/framework/io/json.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

constexpr const char* kRulesKey = "mezzo.rules";
constexpr const char* kDrawsKey = "mezzo.draws";
constexpr const char* kPromotedKey = "mezzo.promoted";

// Each is a scalar of its own in the file. These names are part of the format.
template <class Use>
void for_each_of_version_1(Counters& counters, Use use) {
  auto& [status, scaler, random, bookmark, mask_seed, next_draw, next_thread_draw] = counters;
  use("steps", status.steps);
  use("skipped_steps", status.skipped_steps);
  use("skips_in_a_row", status.skips_in_a_row);
  use("last_skipped_step", status.last_skipped_step);
  use("loss", status.loss);
  use("loss_total", status.loss_total);
  use("gradient_norm", status.gradient_norm);
  use("overflow", status.overflow);
  use("lr", status.lr);
  use("halted", status.halted);
  use("loss_scale", status.loss_scale);
  use("last_loss_scale", status.last_loss_scale);
  use("clean_steps", scaler.clean_steps);
  use("futile_skips", scaler.futile_skips);
  use("random_seed", random.seed);
  use("random_tensors_drawn", random.tensors_drawn);
  use("updates_before_epoch", bookmark.updates_before_epoch);
  use("loss_before_epoch", bookmark.loss_before_epoch);
  use("validated", bookmark.validated);
}

template <class Use>
void for_each_later_one(Counters& counters, Use use) {
  use("mask_seed", counters.mask_seed);
  use("first_loss", counters.status.first_loss);
  use("best_score", counters.bookmark.best_score);
  use("epochs_without_gain", counters.bookmark.epochs_without_gain);
  use("blown_up", counters.bookmark.blown_up);
  use("high_updates", counters.status.high_updates);
  use("next_draw", counters.next_draw);
  use("next_thread_draw", counters.next_thread_draw);
}

template <class Field>
using Wide = std::conditional_t<std::is_floating_point_v<Field>, double, int64_t>;

template <class Field>
StoredTensor scalar(Field value) {
  const auto wide = static_cast<Wide<Field>>(value);
  const auto* bytes = reinterpret_cast<const uint8_t*>(&wide);
  return {std::is_floating_point_v<Field> ? "F64" : "I64", {}, {bytes, bytes + sizeof wide}};
}

std::string run_name(std::string_view name) { return fmt::format("{}{}", kRunPrefix, name); }

template <class Field>
void read_scalar(const Checkpoint& checkpoint, std::string_view name, Field& field) {
  const auto found = checkpoint.tensors.find(run_name(name));
  require(found != checkpoint.tensors.end() && found->second.dtype == scalar(field).dtype &&
              found->second.bytes.size() == 8,
          "{}: {} is missing", checkpoint.source, run_name(name));
  Wide<Field> wide{};
  std::memcpy(&wide, found->second.bytes.data(), sizeof wide);
  field = static_cast<Field>(wide);
}

// Leaves the field as it is for a file of an older version.
template <class Field>
void read_if_there(const Checkpoint& checkpoint, std::string_view name, Field& field) {
  if (checkpoint.tensors.contains(run_name(name))) read_scalar(checkpoint, name, field);
}

std::string text_of(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

template <class Read>
auto read_json(const Checkpoint& checkpoint, const char* key, Read read) try {
  const auto found = checkpoint.metadata.find(key);
  return read(found != checkpoint.metadata.end() ? parse_json(found->second, checkpoint.source + ": its metadata")
                                                 : nlohmann::json());
} catch (const nlohmann::json::exception&) {
  fail("{}: its {} is damaged", checkpoint.source, key);
}

// In a file, a site has a row of these for each of its tensors.
constexpr std::array kFp8Fields = {&Fp8Scale::maximum, &Fp8Scale::trusted, &Fp8Scale::failures};

template <class Use>
void for_each_fp8_site(const Module& model, std::span<Fp8Scale> scales, Use use) {
  for (const auto& layer : model.store()->layers) {
    for (const Op op : kFp8Ops)
      use(run_name(fmt::format("fp8/{}/{}", layer->path, name_of(op))),
          scales.subspan(Fp8Scales::first_of(layer->place, op), kFp8TensorsPerSite));
  }
}

}  // namespace

void write_fp8_scales(const Module& model, Checkpoint& checkpoint) {
  std::vector<Fp8Scale> all = model.store()->fp8->read();
  for_each_fp8_site(model, all, [&](const std::string& name, std::span<const Fp8Scale> scales) {
    std::vector<float> values;
    for (const Fp8Scale& scale : scales) {
      for (const auto field : kFp8Fields) values.push_back(scale.*field);
    }
    if (std::ranges::max(values) > 0)
      checkpoint.set(name, Tensor::from_values(values, {kFp8TensorsPerSite, std::ssize(kFp8Fields)}));
  });
}

std::vector<Fp8Scale> read_fp8_scales(const Module& model, const Checkpoint& checkpoint) {
  std::vector<Fp8Scale> all(model.store()->fp8->scales.size(0));
  for_each_fp8_site(model, all, [&](const std::string& name, std::span<Fp8Scale> scales) {
    if (!checkpoint.tensors.contains(name)) return;
    const std::vector<float> values = checkpoint.get(name).values();
    const auto is_possible = [](float value) { return value == 0 || (value >= 0x1p-64F && value <= 0x1p64F); };
    require(values.size() == scales.size() * kFp8Fields.size(), "{}: {} is damaged", checkpoint.source, name);
    for (size_t i = 0; Fp8Scale& scale : scales) {
      for (const auto field : kFp8Fields) scale.*field = values[i++];
      require(is_possible(scale.maximum) && std::isfinite(scale.failures), "{}: {} is damaged", checkpoint.source,
              name);
    }
  });
  return all;
}

StoredTensor stored_count(int64_t count) { return scalar(count); }

void write_counters(Counters counters, Checkpoint& checkpoint) {
  const auto write = [&](std::string_view name, auto value) { checkpoint.tensors[run_name(name)] = scalar(value); };
  for_each_of_version_1(counters, write);
  for_each_later_one(counters, write);
}

Counters read_counters(const Checkpoint& checkpoint) {
  require(checkpoint.has_optimizer(), "{}: it holds weights alone, with no optimizer", checkpoint.source);
  Counters counters;
  for_each_of_version_1(counters, [&](std::string_view name, auto& field) { read_scalar(checkpoint, name, field); });
  counters.mask_seed = counters.random.seed;
  counters.next_draw = first_draw_of(counters.status.steps);
  for_each_later_one(counters, [&](std::string_view name, auto& field) { read_if_there(checkpoint, name, field); });
  const StepStatus& status = counters.status;
  require(status.skipped_steps >= 0 && status.steps >= status.skipped_steps && std::isnormal(status.loss_scale),
          "{}: its counts of steps or its loss scale are impossible", checkpoint.source);
  counters.scaler.scale = status.loss_scale;
  if (counters.bookmark.blown_up && status.high_updates == 0) counters.status.high_updates = 2;
  return counters;
}

void write_updates(const Optimizer& optimizer, Checkpoint& checkpoint) {
  const Updates& updates = optimizer.transaction().updates();
  const std::vector<Slot>& slots = optimizer.transaction().model().parameters;
  const std::vector<int64_t> counts = updates.read_counts();
  nlohmann::json rules = nlohmann::json::object();
  for (size_t i = 0; i < slots.size(); ++i) {
    if (updates.group_of(i) == nullptr) continue;
    rules[slots[i].name] = updates.group_of(i)->rule.name;
    checkpoint.tensors[run_name("updates/" + slots[i].name)] = scalar(counts[i]);
  }
  checkpoint.metadata[kRulesKey] = text_of(rules);
}

std::vector<int64_t> read_updates(const Optimizer& optimizer, const Checkpoint& checkpoint) {
  const Updates& updates = optimizer.transaction().updates();
  const std::vector<Slot>& slots = optimizer.transaction().model().parameters;
  using Rules = std::map<std::string, std::string>;
  const Rules rules = read_json(
      checkpoint, kRulesKey, [](const nlohmann::json& json) { return json.is_null() ? Rules() : json.get<Rules>(); });
  const int64_t of_all = checkpoint.status().updates();
  std::vector<int64_t> counts(slots.size());
  for (size_t i = 0; i < slots.size(); ++i) {
    if (updates.group_of(i) == nullptr) continue;
    const std::string& name = slots[i].name;
    const std::string& ours = updates.group_of(i)->rule.name;
    if (const auto theirs = rules.find(name); theirs != rules.end())
      require(theirs->second == ours, "{}: {} was trained by {:?}, not {}", checkpoint.source, name, theirs->second,
              ours);
    counts[i] = of_all;
    read_if_there(checkpoint, "updates/" + name, counts[i]);
    require(counts[i] >= 0 && counts[i] <= of_all, "{}: the count of updates of {} is impossible", checkpoint.source,
            name);
  }
  return counts;
}

void write_draws(const Module& model, Checkpoint& checkpoint) {
  const ModelState* state = model.store().get();
  if (state != nullptr && state->draws.is_used && std::ranges::none_of(state->parameters, &Slot::optimizers))
    checkpoint.metadata[kDrawsKey] = text_of(std::pair(state->draws.seed, state->draws.read().next));
}

std::optional<std::pair<uint64_t, uint64_t>> read_draws(const Checkpoint& checkpoint) {
  return read_json(checkpoint, kDrawsKey, [](const nlohmann::json& json) {
    return json.is_null() ? std::nullopt : std::optional(json.get<std::pair<uint64_t, uint64_t>>());
  });
}

void write_promotions(const Module& model, Checkpoint& checkpoint) {
  nlohmann::json all;
  for (const auto& [layer, op, precision, step, owner] : model.promotions())
    all.push_back({{"layer", layer}, {"op", op}, {"precision", name_of(precision)}, {"step", step}});
  if (model.store() != nullptr && !all.empty()) checkpoint.metadata[kPromotedKey] = text_of(all);
}

std::vector<Promotion> read_promotions(const Checkpoint& checkpoint) {
  return read_json(checkpoint, kPromotedKey, [](const nlohmann::json& json) {
    std::vector<Promotion> all;
    for (const nlohmann::json& entry : json)
      all.push_back({entry.at("layer"), entry.at("op"), parse_precision(entry.at("precision").get<std::string>()),
                     entry.at("step")});
    return all;
  });
}

void apply_promotions(const std::vector<Promotion>& promotions, const Module& model) {
  if (model.store() == nullptr) return;
  const ModelState& state = *model.store();
  for (const auto& layer : state.layers) {
    for (auto& [op, site] : layer->sites) state.promote(site, std::nullopt);
  }
  const bool has_bf16 = !model.device().is_cuda() || describe_gpu(model.device()).has_tensor_cores(Math::kBf16);
  for (const auto& [layer, op, precision, step, owner] : promotions) {
    if (LayerSites* sites = state.sites_of(layer))
      state.promote(sites->site_of(op), has_bf16 || precision == Precision::kFp16 ? precision : Precision::kFp32, step);
  }
}

}  // namespace mezzo
