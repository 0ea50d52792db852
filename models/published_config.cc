// What config.json and preprocessor_config.json say of a model.

#include <algorithm>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/io/json.h"
#include "mezzo/models/entries.h"
#include "mezzo/models/published.h"
#include "mezzo/models/vit.h"

namespace mezzo {
namespace {

using Json = nlohmann::json;

const Vocabulary kTransformersTypes = {"resnet", "vit", "dinov2"};

// Without the tag of its weights.
std::string architecture_in(const Json& config) {
  const std::string name = config.at("architecture");
  return name.substr(0, name.find('.'));
}

// What an image processor does about all that its config leaves out.
Json defaults_of_processor(const std::string& name) {
  const Json halves = {0.5, 0.5, 0.5};
  if (name.starts_with("ViT")) return {{"size", 224}, {"resample", 2}, {"image_mean", halves}, {"image_std", halves}};
  if (name.starts_with("ConvNext"))
    return {{"size", 384}, {"resample", 3}, {"crop_pct", 0.875}, {"image_mean", halves}, {"image_std", halves}};
  if (name.starts_with("DeiT"))
    return {{"size", 256},   {"crop_size", 224},     {"do_center_crop", true},
            {"resample", 3}, {"image_mean", halves}, {"image_std", halves}};
  if (!name.starts_with("Bit") && !name.starts_with("CLIP")) return nullptr;
  return {{"size", 224},
          {"crop_size", 224},
          {"do_center_crop", true},
          {"resample", 3},
          {"image_mean", {0.48145466, 0.4578275, 0.40821073}},
          {"image_std", {0.26862954, 0.26130258, 0.27577711}}};
}

std::string how_to_export(const WeightFiles& files, const Json& config) {
  const bool is_of_timm = config.contains("architecture");
  const std::filesystem::path path = files.source();
  const std::string place =
      files.is_on_hub()
          ? files.source().substr(kHubPrefix.size())
          : (std::filesystem::is_directory(path) ? path : std::filesystem::absolute(path).parent_path()).string();
  const std::string name = Json((!is_of_timm         ? ""
                                 : files.is_on_hub() ? "hf-hub:"
                                                     : "local-dir:") +
                                place)
                               .dump(-1, ' ', false, Json::error_handler_t::replace);
  const std::string model =
      is_of_timm
          ? fmt::format(R"(import json, timm, torch; m = timm.create_model({}, pretrained=True); c = m.pretrained_cfg)",
                        name)
          : fmt::format(
                R"(import json, torch, transformers as t; m = t.AutoModelForImageClassification.from_pretrained({0}); i = t.AutoImageProcessor.from_pretrained({0}); s = getattr(m.config, "image_size", 224); c = dict(input_size=(3, s, s), mean=i.image_mean, std=i.image_std))",
                name);
  return "Export it, and pass --model net.onnx: python -c " +
         shell_quoted(
             model +
             R"(; p = torch.onnx.export(m.train(), (torch.randn(2, *c["input_size"]),), opset_version=23, optimize=False, dynamic_shapes=({0: torch.export.Dim("batch")},)); p.model.metadata_props["pretrained_cfg"] = json.dumps(c); p.save("net.onnx"))");
}

class ConfigReader {
 public:
  ConfigReader(PretrainedWeights& pretrained, const std::function<void(const std::string&)>& notice)
      : weights_(pretrained.weights), card_(pretrained.card), notice_(notice) {}

  void read_timm(const Json& config) {
    const std::string architecture = architecture_in(config);
    require(std::ranges::count(model_entry(card_.model).published_as, architecture) > 0,
            "{}: it is timm's {}, which has the weights of {} but computes something else; see `mezzo models`",
            weights_.source, architecture, card_.model);
    const Json arguments = config.value("model_args", Json::object());
    read_pool(arguments.contains("global_pool") ? arguments : config);
    for (const auto& [name, value] : arguments.items()) {
      static const Vocabulary kShowInWeights = {"num_classes", "in_chans", "img_size",    "patch_size",
                                                "global_pool", "fc_norm",  "init_values", "ls_init_value"};
      static const Vocabulary kChangeNothing = {"dynamic_img_size", "strict_img_size", "weight_init",
                                                "zero_init_last",   "head_init_scale", "exportable"};
      if (!kShowInWeights.contains(name) && !kChangeNothing.contains(name) && name.find("drop") == std::string::npos)
        expect(arguments, name, nullptr);
    }

    read_timm_images(config);
  }

  void read_timm_images(const Json& config) {
    const Json arguments = config.value("model_args", Json::object());
    const Json given = config.value("pretrained_cfg", config);
    for (const char* key : {"labels", "label_names", "id2label"}) {
      for (const Json* where : {&given, &config}) set_classes(where->value(key, Json()));
    }
    if (given.contains("input_size")) set_size(given["input_size"].at(1), given["input_size"].at(2));
    if (const Json size = arguments.value("img_size", Json()); !size.is_null() && is_vit())
      set_size(size.is_array() ? size.at(0) : size, size.is_array() ? size.at(1) : size);
    set_statistics(given.value("mean", Json()), given.value("std", Json()), 255);
    const Json mode = given.value("crop_mode", Json());
    if (!mode.is_null() && mode != "squash" && mode != "border") expect(given, "crop_mode", "center");
    expect(given, "crop_border_pixels", 0);
    set_resizing(given.value("crop_pct", 0.875), given.value("interpolation", "bicubic"),
                 mode == "squash"   ? Fit::kStretch
                 : mode == "border" ? Fit::kPad
                                    : Fit::kCrop);
    for (size_t c = 0; c < 3 && mode == "border"; ++c) {
      const float mean = card_.statistics.mean[c % card_.statistics.mean.size()];
      card_.format.resizing.fill[c] = static_cast<uint8_t>(std::clamp(std::nearbyint(mean), 0.0F, 255.0F));
    }
  }

  void read_transformers(const Json& config) {
    const std::string type = config.at("model_type");
    expect(config, "hidden_act", type == "resnet" ? "relu" : "gelu");
    for (const char* name : {"downsample_in_first_stage", "downsample_in_bottleneck"}) expect(config, name, false);
    if (type != "resnet") {
      expect(config, "num_attention_heads", stored_shape(weights_, "pos_embed").back() / 64);
      card_.options["epsilon"] = config.value("layer_norm_eps", type == "vit" ? 1e-12 : 1e-6);
    }
    read_labels(config);
  }

  void read_labels(const Json& config) { set_classes(config.value("id2label", Json())); }

  void read_processor(const std::string& model_type, const Json& own) {
    if (own.empty())
      return notice_(fmt::format("{} has no preprocessor_config.json, so images are prepared as is usual for {}",
                                 weights_.source, card_.model));
    const std::string usual = model_type == "resnet" && !own.contains("crop_size") ? "ConvNext"
                              : model_type == "vit" && !own.contains("crop_size")  ? "ViT"
                                                                                   : "Bit";
    const std::string name = own.value("image_processor_type", own.value("feature_extractor_type", usual));
    Json given = defaults_of_processor(name);
    // The graph of another network takes the same steps.
    if (given.is_null() && card_.graph && own.contains("size")) given = defaults_of_processor("ViT");
    require(!given.is_null(), "{}: its images are prepared by {}, which Mezzo lacks", weights_.source, name);
    given.update(own);
    for (const auto& [key, value] : given.items()) {
      static const Vocabulary kSteps = {"do_center_crop", "do_normalize", "do_rescale", "do_resize", "do_convert_rgb"};
      require(!key.starts_with("do_") || kSteps.contains(key) || value == false,
              "{}: its images are prepared with {}, which Mezzo lacks", weights_.source, key);
    }
    read_geometry(name, given);
    const bool normalizes = given.value("do_normalize", true);
    set_statistics(normalizes ? given["image_mean"] : Json(0), normalizes ? given["image_std"] : Json(1),
                   given.value("do_rescale", true) ? 1 / given.value("rescale_factor", 1 / 255.0) : 1);
  }

  void read_task(const Json& config) {
    const std::string task = config.value("problem_type", "");
    card_.multi_label = card_.multi_label || task == "multi_label_classification";
    if (task != "regression" || card_.classes.empty()) return;
    notice_(fmt::format("{} has a head for regression, which gives no classes and is left out", weights_.source));
    card_.classes.clear();
  }

 private:
  bool is_vit() const { return !card_.graph && card_.model.starts_with("vit"); }

  void expect(const Json& config, const std::string& name, const Json& ours) const {
    if (config.contains(name) && !config[name].is_null() && config[name] != ours)
      fail("{}: it has the weights of {}, but its {} is {}, so it computes something else", weights_.source,
           card_.model, name, config[name].dump());
  }

  void read_pool(const Json& config) {
    const Json pool = config.value("global_pool", Json());
    if (is_vit() && (pool == "avg" || pool == "token")) {
      card_.options["pool"] = static_cast<double>(pool == "avg" ? VitPool::kMean : VitPool::kToken);
    } else if (pool != "fast" && pool != "fastavg") {
      expect(config, "global_pool", is_vit() ? "token" : "avg");
    }
  }

  void read_geometry(const std::string& processor, const Json& given) {
    const auto side = [](const Json& size, const char* which) {
      if (size.is_array()) return size.at(which == std::string_view("height") ? 0 : 1).get<double>();
      return (size.is_number() ? size : size.at(size.contains("shortest_edge") ? "shortest_edge" : which))
          .get<double>();
    };
    const Json& size = given["size"];
    const bool is_convnext = processor.starts_with("ConvNext");
    const bool crops = given.value("do_center_crop", false) && given.contains("crop_size");
    const Json& shown = crops ? given["crop_size"] : size;
    set_size(side(shown, "height"), side(shown, "width"));
    // Each of these would have the size or the scale follow the picture's.
    const bool keeps_shape = size.contains("shortest_edge") ||
                             (size.is_number() && !processor.starts_with("ViT") && !processor.starts_with("DeiT"));
    const double share = side(shown, "height") / side(size, "height");
    require(!size.contains("longest_edge") && (given.value("do_resize", true) || !crops) &&
                (crops || is_convnext || !keeps_shape) &&
                std::abs(side(shown, "width") / side(size, "width") - share) < 1e-6,
            "{}: Mezzo cannot prepare images by its size {}{}", weights_.source, size.dump(),
            crops ? fmt::format(", crop_size {} and do_resize {}", shown.dump(), given.value("do_resize", true))
                  : " with no crop");
    constexpr const char* kPillows[] = {"nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"};
    const size_t filter = given["resample"];
    const std::string name = filter < std::size(kPillows) ? kPillows[filter] : std::to_string(filter);
    // ConvNeXt's processor, which ResNet uses too, crops below 384 pixels.
    if (is_convnext && !crops && side(size, "height") < 384 && given.value("do_resize", true))
      return set_resizing(given["crop_pct"], name, Fit::kCrop);
    set_resizing(share, name, crops && keeps_shape ? Fit::kCrop : Fit::kStretch);
  }

  void set_size(double height, double width) {
    require(std::min(height, width) >= 1 && std::max(height, width) <= 4096, "{}: its image size must be 1 to 4096",
            weights_.source);
    card_.format.height = std::llround(height);
    card_.format.width = std::llround(width);
  }

  void set_resizing(double share, const std::string& filter, Fit fit) {
    require(share > 0 && share <= kMaxCropShare, "{}: its crop's share must be above 0 and at most {}", weights_.source,
            kMaxCropShare);
    const auto* found = std::ranges::find(kInterpolationNames, filter);
    require(found != kInterpolationNames.end(), "{}: its images are resized by the filter {}, and Mezzo has {}",
            weights_.source, filter, fmt::join(kInterpolationNames, ", "));
    card_.format.resizing = {share, static_cast<Interpolation>(found - kInterpolationNames.begin()), fit};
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
    if (!names.is_structured() || names.size() != card_.classes.size()) return;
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

void require_known_architecture(WeightFiles& files) try {
  const Json config = files.object("config.json");
  const auto is_known = [&](const std::string& name) {
    return std::ranges::count(model_entry(name).published_as, architecture_in(config)) > 0;
  };
  if (config.contains("architecture")) {
    require(std::ranges::any_of(model_names(), is_known),
            "{}: it is timm's {}, which Mezzo lacks; see `mezzo models`. {}", files.source(), architecture_in(config),
            how_to_export(files, config));
  } else if (config.contains("model_type")) {
    const std::string type = config["model_type"];
    require(kTransformersTypes.contains(type), "{}: it is transformers' {}, and of their classifiers Mezzo has {}. {}",
            files.source(), type, fmt::join(kTransformersTypes, ", "), how_to_export(files, config));
  }
} catch (const Json::exception& error) {
  fail("{}: its config cannot be read: {}", files.source(), error.what());
}

void read_preprocessing(PretrainedWeights& pretrained, WeightFiles& files, const std::string& of_timm,
                        const std::function<void(const std::string&)>& notice) try {
  ModelCard& card = pretrained.card;
  card.format = {224, 224, card.format.channels, true};
  card.statistics = imagenet_statistics(card.format.channels);
  const Json config =
      of_timm.empty()
          ? files.object("config.json")
          : Json{{"pretrained_cfg", parse_json(of_timm, pretrained.weights.source + ": its pretrained_cfg")}};
  const Json processor = of_timm.empty() ? files.object("preprocessor_config.json") : Json::object();
  ConfigReader reader(pretrained, notice);
  reader.read_labels(config);
  reader.read_task(config);
  if (config.contains("pretrained_cfg") || config.contains("mean")) return reader.read_timm_images(config);
  if (!processor.empty()) return reader.read_processor(config.value("model_type", ""), processor);
  pretrained.states_preprocessing = false;
} catch (const Json::exception& error) {
  fail("{}: its config cannot be read: {}", pretrained.weights.source, error.what());
}

void read_published(PretrainedWeights& pretrained, WeightFiles& files,
                    const std::function<void(const std::string&)>& notice) try {
  require_known_architecture(files);
  strip_wrappers(pretrained.weights);
  pretrained.is_of_transformers = rename_from_transformers(pretrained.weights);
  pretrained.card = card_of(pretrained.weights);
  const Json config = files.object("config.json");
  ConfigReader reader(pretrained, notice);
  if (config.contains("architecture")) {
    reader.read_timm(config);
  } else if (config.contains("model_type")) {
    reader.read_transformers(config);
    Json processor = files.object("preprocessor_config.json");
    if (processor.empty() && !files.is_on_hub())
      processor = files.object("processor_config.json").value("image_processor", Json::object());
    reader.read_processor(config["model_type"], processor);
  } else {
    pretrained.states_preprocessing = false;
    notice(fmt::format("{} has no config.json beside it, so it is taken for a plain {}, with the usual preprocessing",
                       pretrained.weights.source, pretrained.card.model));
  }
  reader.read_task(config);
} catch (const Json::exception& error) {
  fail("{}: its config cannot be read: {}", pretrained.weights.source, error.what());
}

}  // namespace mezzo
