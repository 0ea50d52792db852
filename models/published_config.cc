// What config.json and preprocessor_config.json say of a model.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/published.h"

namespace mezzo {
namespace {

using Json = nlohmann::json;

Json read_json(const std::optional<std::filesystem::path>& file) {
  if (!file) return Json::object();
  Json json = Json::parse(read_text(*file, 32), nullptr, false);
  require(json.is_object(), "{}: it is not a JSON object", file->string());
  for (auto entry = json.begin(); entry != json.end();) entry = entry->is_null() ? json.erase(entry) : std::next(entry);
  return json;
}

class ConfigReader {
 public:
  ConfigReader(PretrainedWeights& pretrained, const std::function<void(const std::string&)>& notice)
      : weights_(pretrained.weights), card_(pretrained.card), notice_(notice) {}

  void read_timm(const Json& config) {
    const std::string architecture = config.at("architecture");
    require(std::ranges::count(model_entry(card_.model).published_as, architecture) > 0,
            "{}: it is timm's {}, which has the weights of {} but computes something else; see `mezzo models`",
            weights_.source, architecture, card_.model);
    expect(config, "global_pool", card_.model.starts_with("vit") ? "token" : "avg");
    const Json arguments = config.value("model_args", Json::object());
    for (const auto& [name, value] : arguments.items()) {
      const bool shows_in_weights =
          name == "num_classes" || name == "in_chans" || name == "img_size" || name == "patch_size";
      if (!shows_in_weights && name.find("drop") == std::string::npos) expect(arguments, name, nullptr);
    }
    set_classes(config.value("label_names", Json::array()));

    const Json given = config.value("pretrained_cfg", config);
    if (given.contains("input_size")) set_size(given["input_size"].at(1), given["input_size"].at(2));
    set_statistics(given.value("mean", Json()), given.value("std", Json()), 255);
    set_resizing(given.value("crop_pct", 0.875), given.value("interpolation", "bicubic"),
                 given.value("crop_mode", "") == "squash");
  }

  void read_transformers(const Json& config, const Json& given) {
    const std::string type = config.at("model_type");
    require(type == "resnet" || type == "vit" || type == "dinov2",
            "{}: it is transformers' {}, which has the weights of {} but computes something else", weights_.source,
            type, card_.model);
    expect(config, "hidden_act", type == "resnet" ? "relu" : "gelu");
    for (const char* name : {"downsample_in_first_stage", "downsample_in_bottleneck"}) expect(config, name, false);
    if (type != "resnet") {
      expect(config, "num_attention_heads", stored_shape(weights_, "pos_embed").back() / 64);
      card_.options["epsilon"] = config.value("layer_norm_eps", type == "vit" ? 1e-12 : 1e-6);
    }
    set_classes(config.value("id2label", Json::array()));
    if (given.empty())
      return notice_(fmt::format("{} has no preprocessor_config.json, so images are prepared as is usual for {}",
                                 weights_.source, card_.model));

    const auto side = [](const Json& size, const char* which) {
      return size.is_number() ? size.get<double>()
                              : size.at(size.contains("shortest_edge") ? "shortest_edge" : which).get<double>();
    };
    const Json size = given.value("size", Json(224));
    const bool crops = given.value("do_center_crop", false) && given.contains("crop_size");
    const Json& shown = crops ? given["crop_size"] : size;
    set_size(side(shown, "height"), side(shown, "width"));
    // ConvNeXt's processor, which ResNet uses too, crops below 384 pixels.
    const bool has_share = given.contains("crop_pct") && side(size, "height") < 384;
    const int filter = given.value("resample", 2);
    set_resizing(has_share ? given["crop_pct"].get<double>() : side(shown, "height") / side(size, "height"),
                 filter == 2   ? "bilinear"
                 : filter == 3 ? "bicubic"
                               : fmt::format("filter {}", filter),
                 !has_share && (!crops || size.contains("height")));
    const bool normalizes = given.value("do_normalize", true);
    set_statistics(normalizes ? given.value("image_mean", Json()) : Json(0),
                   normalizes ? given.value("image_std", Json()) : Json(1),
                   given.value("do_rescale", true) ? 1 / given.value("rescale_factor", 1 / 255.0) : 1);
  }

 private:
  void expect(const Json& config, const std::string& name, const Json& ours) const {
    if (config.contains(name) && config[name] != ours)
      fail("{}: it has the weights of {}, but its {} is {}, so it computes something else", weights_.source,
           card_.model, name, config[name].dump());
  }

  void set_size(double height, double width) {
    require(std::min(height, width) >= 1 && std::max(height, width) <= 4096, "{}: its image size must be 1 to 4096",
            weights_.source);
    card_.format.height = std::llround(height);
    card_.format.width = std::llround(width);
  }

  void set_resizing(double share, const std::string& filter, bool stretches) {
    require(share > 0, "{}: its crop's share must be above 0", weights_.source);
    if (share > 1) notice_(fmt::format("{} asks for a border around each image; it gets none", weights_.source));
    if (filter != "bilinear" && filter != "bicubic")
      notice_(fmt::format("{} asks for resizing by {}; it gets bicubic", weights_.source, filter));
    card_.format.resizing = {std::min(share, 1.0),
                             filter == "bilinear" ? Interpolation::kBilinear : Interpolation::kBicubic, stretches};
  }

  void set_statistics(const Json& mean, const Json& deviation, double unit) {
    for (const auto& [given, into] :
         {std::pair{&mean, &card_.statistics.mean}, {&deviation, &card_.statistics.deviation}}) {
      for (size_t c = 0; c < into->size() && !given->is_null(); ++c)
        (*into)[c] = static_cast<float>(unit * (given->is_number() ? *given : given->at(c)).get<double>());
    }
    require(std::ranges::all_of(card_.statistics.deviation, [](float value) { return std::isnormal(value); }),
            "{}: its deviation of pixels must not be 0", weights_.source);
  }

  // A list, or an object by number. transformers makes up LABEL_0 and so on.
  void set_classes(const Json& names) {
    if (names.size() != card_.classes.size()) return;
    for (size_t i = 0; i < names.size(); ++i) {
      const std::string name = names.is_array() ? names.at(i) : names.at(std::to_string(i));
      if (name != fmt::format("LABEL_{}", i)) card_.classes[i] = class_name(name);
    }
  }

  const Checkpoint& weights_;
  ModelCard& card_;
  const std::function<void(const std::string&)>& notice_;
};

}  // namespace

void read_published(PretrainedWeights& pretrained, const FileFinder& find,
                    const std::function<void(const std::string&)>& notice) try {
  strip_wrappers(pretrained.weights);
  pretrained.is_of_transformers = rename_from_transformers(pretrained.weights);
  pretrained.card = card_of(pretrained.weights);
  const Json config = read_json(find("config.json"));
  ConfigReader reader(pretrained, notice);
  if (config.contains("architecture")) return reader.read_timm(config);
  if (config.contains("model_type"))
    return reader.read_transformers(config, read_json(find("preprocessor_config.json")));
  pretrained.states_preprocessing = false;
  notice(fmt::format("{} has no config.json beside it, so it is taken for a plain {}, with the usual preprocessing",
                     pretrained.weights.source, pretrained.card.model));
} catch (const Json::exception& error) {
  fail("{}: its config cannot be read: {}", pretrained.weights.source, error.what());
}

}  // namespace mezzo
