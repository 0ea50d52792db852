#include "mezzo/models/config_keys.h"

namespace mezzo {

ConfigKeys::ConfigKeys(WeightFiles& files, const std::string& name)
    : keys_(files.object(name)), place_(fmt::format("{}: its {}", files.source(), name)) {
  require(!empty(), "{}: it has no {}", files.source(), name);
}

nlohmann::json ConfigKeys::take(const std::string& key) {
  nlohmann::json value = keys_.value(key, nlohmann::json());
  keys_.erase(key);
  return value;
}

ConfigKeys ConfigKeys::inner(const std::string& key) {
  nlohmann::json keys = get(key, nlohmann::json::object());
  if (!keys.is_object()) refuse(key, keys);
  return {std::move(keys), fmt::format("{}, in {},", place_, key)};
}

void ConfigKeys::expect(const std::string& key, const nlohmann::json& only_value) {
  if (const nlohmann::json value = get(key, only_value); value != only_value) refuse(key, value);
}

void ConfigKeys::ignore(std::initializer_list<const char*> keys) {
  for (const char* key : keys) keys_.erase(key);
}

void ConfigKeys::refuse_the_rest() const {
  for (const auto& entry : keys_.items()) {
    if (!entry.key().starts_with('_') && !entry.value().empty() && entry.value() != false)
      refuse(entry.key(), entry.value());
  }
}

void ConfigKeys::refuse(const std::string& key, const nlohmann::json& value) const {
  fail("{} has {:?}: {:.80}, which Mezzo does not implement", place_, key, value.dump(-1, ' ', true));
}

}  // namespace mezzo
