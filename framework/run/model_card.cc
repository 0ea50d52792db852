#include "mezzo/framework/run/model_card.h"

#include <algorithm>

#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/io/json.h"
#include "mezzo/framework/run/stored_record.h"

namespace mezzo {
namespace {

ImageFormat format_in(const nlohmann::json& json, const std::string& source) {
  const auto place_in = [&](const auto& names, const std::string& name) {
    require(std::ranges::count(names, name) > 0, "{}: its {} has an unknown {:?}", source, ModelCard::kKey, name);
    return std::ranges::find(names, name) - names.begin();
  };
  // Up to format version 2, the fit was a flag.
  const std::string fit = json.value("fit", json.value("stretches", false) ? "stretch" : "crop");
  const Resizing resizing{
      json.value("crop_share", Resizing().crop_share),
      static_cast<Interpolation>(place_in(kInterpolationNames, json.value("interpolation", "bilinear"))),
      static_cast<Fit>(place_in(kFitNames, fit)), json.value("crops_at_random", true),
      json.value("fill", Resizing().fill)};
  require(resizing.crop_share > 0 && resizing.crop_share <= kMaxCropShare, "{}: its crop_share is impossible", source);
  const auto [low, high] = json.value("value_range", std::array<double, 2>());
  return {json.at("height"), json.at("width"), json.at("channels"), json.at("photographs"), resizing, {low, high}};
}

std::string geometry_of(const ImageFormat& format) {
  const Resizing& resizing = format.resizing;
  const auto [height, width] = size_before_crop(format);
  const std::string scaled = fmt::format("{} wide and {} high", width, height);
  const std::string shown = fmt::format("{} wide and {} high", format.width, format.height);
  const std::string filter = fmt::format("with Pillow's {} filter", name_of(resizing.interpolation));
  if (resizing.fit == Fit::kCrop && !format.photographs)
    return fmt::format("take the largest middle part of the model's shape, and resize it to {} {}", shown, filter);
  const std::string resize =
      resizing.fit == Fit::kStretch ? "stretch it to " + scaled
      : resizing.fit == Fit::kPad   ? "resize it, keeping its shape, until it just fits into " + scaled
      : height == width             ? fmt::format("resize it, keeping its shape, to a shorter side of {}", width)
                                    : "resize it, keeping its shape, until it just covers " + scaled;
  const bool pads = resizing.fit == Fit::kPad || resizing.crop_share > 1;
  return fmt::format(
      "{} {}{}", resize, filter,
      pads ? fmt::format("; centre it on a canvas {}, of the colour ({})", shown, fmt::join(resizing.fill, ", "))
      : resizing.fit == Fit::kStretch && scaled == shown ? ""
                                                         : "; crop the middle, " + shown);
}

}  // namespace

std::optional<ModelCard> ModelCard::stored_in(const Checkpoint& checkpoint) try {
  if (!checkpoint.metadata.contains(kKey)) return std::nullopt;
  const nlohmann::json json = parse_json(checkpoint.metadata.at(kKey), checkpoint.source + ": its metadata");
  return ModelCard{json.at("name"),
                   json.value("small_images", false),
                   json.at("classes"),
                   format_in(json, checkpoint.source),
                   {json.at("mean"), json.at("deviation")},
                   json.value("multi_label", false),
                   json.value("options", std::map<std::string, double>()),
                   json.value("mirrors", true),
                   record_in(checkpoint),
                   checkpoint.metadata.contains(kGraphKey)
                       ? std::make_shared<std::string>(checkpoint.metadata.at(kGraphKey))
                       : nullptr};
} catch (const nlohmann::json::exception& error) {
  fail("{}: its {} is damaged: {}", checkpoint.source, kKey, error.what());
}

std::map<std::string, std::string> ModelCard::metadata() const {
  std::map<std::string, std::string> all = record ? metadata_of(*record) : std::map<std::string, std::string>();
  all[kKey] = json();
  if (graph) all[kGraphKey] = *graph;
  return all;
}

void ModelCard::attach_to(Checkpoint& checkpoint) const {
  for (auto& [key, value] : metadata()) checkpoint.metadata[key] = std::move(value);
}

std::string ModelCard::preprocessing() const {
  const std::string range = format.range.is_set() ? fmt::format("{} to {}", format.range.low, format.range.high)
                                                  : "their type's range, or 0 to 1 for floating point,";
  return fmt::format(
      "Take the first frame, and turn it upright by its EXIF orientation; map samples of over 8 bits from {} onto 0 to "
      "255; lay transparency over white; convert an ICC profile or PNG's gamma to sRGB; make it {}; {}; then (value - "
      "mean) / deviation, with values from 0 to 255, mean [{:g}] and deviation [{:g}]",
      range, format.channels == 1 ? "grey, by Rec. 601" : "RGB", geometry_of(format), fmt::join(statistics.mean, ", "),
      fmt::join(statistics.deviation, ", "));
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
                        {"fit", name_of(format.resizing.fit)},
                        {"crops_at_random", format.resizing.crops_at_random},
                        {"fill", format.resizing.fill},
                        {"value_range", {format.range.low, format.range.high}},
                        {"mirrors", mirrors},
                        {"preprocessing", preprocessing()},
                        {"multi_label", multi_label},
                        {"options", options}}
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace mezzo
