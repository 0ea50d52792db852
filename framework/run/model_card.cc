#include "mezzo/framework/run/model_card.h"

#include <nlohmann/json.hpp>
#include "mezzo/framework/runtime/require.h"

namespace mezzo {

std::optional<ModelCard> ModelCard::stored_in(const Checkpoint& checkpoint) try {
  if (!checkpoint.metadata.contains(kKey)) return std::nullopt;
  const auto json = nlohmann::json::parse(checkpoint.metadata.at(kKey));
  return ModelCard{json.at("name"),
                   json.value("small_images", false),
                   json.at("classes"),
                   {json.at("height"), json.at("width"), json.at("channels"), json.at("photographs")},
                   {json.at("mean"), json.at("deviation")}};
} catch (const nlohmann::json::exception& error) {
  fail("{}: its {} is damaged: {}", checkpoint.source, kKey, error.what());
}

std::string ModelCard::json() const {
  return nlohmann::json{{"name", model},
                        {"small_images", small_images},
                        {"classes", classes},
                        {"height", format.height},
                        {"width", format.width},
                        {"channels", format.channels},
                        {"photographs", format.photographs},
                        {"mean", statistics.mean},
                        {"deviation", statistics.deviation}}
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace mezzo
