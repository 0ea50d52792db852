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
  for (const auto& [layer, op, precision, step] : promotions)
    all.push_back({{"layer", layer}, {"op", op}, {"precision", name_of(precision)}, {"step", step}});
  return all;
}

}  // namespace

std::string json_line(const Record& record) {
  Json line;
  for (const auto& field : record)
    std::visit([&](const auto& value) { line[field.first] = json_of(value); }, field.second);
  return line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Record record_of(const std::string& event, const Progress& progress) {
  return {{"event", event},
          {"epoch", progress.epoch},
          {"steps", progress.status.steps},
          {"skipped_steps", progress.status.skipped_steps},
          {"loss_scale", progress.status.loss_scale},
          {"lr", progress.status.lr},
          {"loss", progress.loss},
          {"validation_loss", progress.validation.loss},
          {"top1", progress.validation.top1},
          {"images_per_s", progress.images_per_second},
          {"seconds", seconds_since_start()}};
}

Record record_of(const Healing& healing) {
  return {
      {"event", "promotion"}, {"cause", healing.underflow ? "underflow" : "overflow"}, {"promoted", healing.promoted}};
}

double seconds_since_start() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - kProcessStart).count();
}

}  // namespace mezzo
