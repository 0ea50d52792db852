#include "mezzo/framework/run/record.h"

#include <chrono>
#include <nlohmann/json.hpp>

namespace mezzo {
namespace {

using Json = nlohmann::ordered_json;

const auto kProcessStart = std::chrono::steady_clock::now();

template <class Value>
Json json_of(const Value& value) {
  return value;
}

Json json_of(const std::vector<Promotion>& promotions) {
  Json all = Json::array();
  for (const auto& [layer, op, precision, step, model] : promotions) {
    all.push_back({{"layer", layer}, {"op", op}, {"precision", name_of(precision)}, {"step", step}});
    if (!model.empty()) all.back()["model"] = model;
  }
  return all;
}

Json json_of(const Record& record);

Json json_of(const std::vector<Record>& records) {
  Json all = Json::array();
  for (const Record& record : records) all.push_back(json_of(record));
  return all;
}

Json json_of(const Record& record) {
  Json object;
  for (const RecordField& field : record)
    std::visit([&](const auto& value) { object[field.key] = json_of(value); }, field.value);
  return object;
}

}  // namespace

std::string json_line(const Record& record) {
  return json_of(record).dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Record record_of(const std::string& event, const Progress& progress) {
  const bool is_validated = progress.validation.images > 0;
  Record record{{"event", event},
                {"epoch", progress.epoch},
                {"steps", progress.status.steps},
                {"skipped_steps", progress.status.skipped_steps},
                {"loss_scale", progress.status.loss_scale},
                {"lr", progress.status.lr},
                {"loss", progress.loss},
                {"validation_loss", is_validated ? progress.validation.loss : NAN},
                {"top1", is_validated ? progress.validation.top1 : NAN},
                {"images_per_s", progress.images_per_second},
                {"seconds", seconds_since_start()},
                {"balanced_accuracy", progress.validation.balanced_accuracy}};
  if (std::isfinite(progress.validation.mean_ap)) record.emplace_back("mean_ap", progress.validation.mean_ap);
  return record;
}

Record record_of(const Healing& healing) {
  return {
      {"event", "promotion"}, {"cause", healing.underflow ? "underflow" : "overflow"}, {"promoted", healing.promoted}};
}

double seconds_since_start() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - kProcessStart).count();
}

}  // namespace mezzo
