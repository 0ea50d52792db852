#include "mezzo/framework/run/model_card.h"

#include <nlohmann/json.hpp>
#include "mezzo/framework/runtime/require.h"

namespace mezzo {

std::optional<ModelCard> ModelCard::stored_in(const Checkpoint& checkpoint) try {
  if (!checkpoint.metadata.contains(kKey)) return std::nullopt;
  const auto json = nlohmann::json::parse(checkpoint.metadata.at(kKey));
  const Resizing resizing{
      json.value("crop_share", Resizing().crop_share),
      json.value("interpolation", "") == "bicubic" ? Interpolation::kBicubic : Interpolation::kBilinear,
      json.value("stretches", false)};
  require(resizing.crop_share > 0 && resizing.crop_share <= 1, "{}: its crop_share is impossible", checkpoint.source);
  return ModelCard{json.at("name"),
                   json.value("small_images", false),
                   json.at("classes"),
                   {json.at("height"), json.at("width"), json.at("channels"), json.at("photographs"), resizing},
                   {json.at("mean"), json.at("deviation")},
                   json.value("multi_label", false),
                   json.value("options", std::map<std::string, double>())};
} catch (const nlohmann::json::exception& error) {
  fail("{}: its {} is damaged: {}", checkpoint.source, kKey, error.what());
}

std::string ModelCard::preprocessing() const {
  const Resizing& resizing = format.resizing;
  const std::string part = !format.photographs ? "the largest middle part of that shape"
                                               : fmt::format("the middle {:g}% of {}", 100 * resizing.crop_share,
                                                             resizing.stretches ? "each side" : "the shorter side");
  return fmt::format(
      "{}, {} pixels wide and {} high, from {} by an antialiased {} filter; then (value - mean) / deviation, with "
      "values from 0 "
      "to 255, mean [{:g}] and deviation [{:g}]",
      format.channels == 1 ? "Grey" : "RGB", format.width, format.height, part, name_of(resizing.interpolation),
      fmt::join(statistics.mean, ", "), fmt::join(statistics.deviation, ", "));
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
                        {"deviation", statistics.deviation},
                        {"pixel_range", {0, 255}},
                        {"crop_share", format.resizing.crop_share},
                        {"interpolation", name_of(format.resizing.interpolation)},
                        {"stretches", format.resizing.stretches},
                        {"preprocessing", preprocessing()},
                        {"multi_label", multi_label},
                        {"options", options}}
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace mezzo
