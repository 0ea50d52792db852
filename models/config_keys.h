#pragma once

#include "mezzo/models/weight_files.h"

namespace mezzo {

// A JSON object of settings. Each is taken out as it is read, so that one which nobody has read can be refused.
class ConfigKeys {
 public:
  // Throws InvalidInput if there is no such file.
  ConfigKeys(WeightFiles& files, const std::string& name);

  // Throws InvalidInput for a value of another type.
  template <class T>
  T get(const std::string& key, const T& otherwise) {
    const nlohmann::json value = take(key);
    if (value.is_null()) return otherwise;
    if (std::is_same_v<T, int64_t> && !value.is_number_integer()) refuse(key, value);
    try {
      return value.get<T>();
    } catch (const nlohmann::json::exception&) {
      refuse(key, value);
    }
  }
  // An object within this one; empty if there is none.
  ConfigKeys inner(const std::string& key);
  bool empty() const { return keys_.empty(); }

  // It may be left out.
  void expect(const std::string& key, const nlohmann::json& only_value);
  void ignore(std::initializer_list<const char*> keys);
  // One that is false or empty turns nothing on, and one that begins with _ is a note.
  void refuse_the_rest() const;
  [[noreturn]] void refuse(const std::string& key, const nlohmann::json& value) const;

 private:
  ConfigKeys(nlohmann::json keys, std::string place) : keys_(std::move(keys)), place_(std::move(place)) {}

  nlohmann::json take(const std::string& key);

  nlohmann::json keys_;
  std::string place_;
};

}  // namespace mezzo
