#include "mezzo/vision/trained_model.h"

#include "mezzo/framework/export/exported_model.h"
#include "mezzo/framework/run/stored_record.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/onnx/onnx_model.h"
#include "mezzo/models/onnx/source.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/example_images.h"
#include "mezzo/vision/outputs.h"

namespace mezzo {

namespace {

onnx::Model as_onnx(Module& model, const ModelCard& card, bool any_image_size) {
  std::map<std::string, std::string> metadata = card.metadata();
  metadata.erase(ModelCard::kGraphKey);
  if (const auto* imported = dynamic_cast<const OnnxModel*>(&model)) return imported->source(metadata).model;
  const Tensor example =
      Tensor::zeros({1, card.format.height, card.format.width, card.format.channels}, DType::kFloat32, model.device());
  return onnx_model_of(model, example, {"images", "logits", true, metadata, any_image_size});
}

}  // namespace

Counterpart TrainedModel::counterpart() const {
  if (const auto* imported = dynamic_cast<const OnnxModel*>(model_.get())) {
    std::vector<std::string> lacked = imported->lacked_tensors();
    if (imported->has_folded_norms()) return {"", {"its batch norms are folded away"}};
    for (std::string& name : lacked) name = fmt::format("it lacks {}, which the exporter left out", name);
    return {"", lacked};
  }
  const ModelEntry& entry = model_entry(card_.model);
  return entry.counterpart ? entry.counterpart(card_) : Counterpart();
}

void TrainedModel::check_export(const std::filesystem::path& file) const {
  require_head();
  check_output(file, {source_}, file.extension() == ".onnx" ? OutputKind::kOther : OutputKind::kWeights);
  if (card_.record && card_.record->size() > kMaxImagesInMetadata)
    notice_(
        "The file has no room for the fingerprints of so many images, so eval of it would count those it trained on");
}

void TrainedModel::export_to(const std::filesystem::path& file) const {
  require(file.extension() == ".onnx" || file.extension() == ".safetensors",
          "{}: the name must end in .safetensors or .onnx", file.string());
  check_export(file);
  if (file.extension() == ".onnx") return write_onnx(as_onnx(*model_, card_, false), file);
  const auto* imported = dynamic_cast<const OnnxModel*>(model_.get());
  Checkpoint weights = imported != nullptr ? imported->state_dict() : Checkpoint(*model_);
  card_.attach_to(weights);
  weights.save(file);
}

Conversion TrainedModel::convert_to(const std::filesystem::path& file, const ConversionOptions& options,
                                    const std::optional<OnnxInputs>& inputs) const {
  const config::Run& run = config_.fields().run;
  require(file.extension() == ".onnx", "{}: the name must end in .onnx", file.string());
  require(inputs || trained_on_ || run.has_data(),
          "{} does not say what it was trained on, and it takes real inputs to choose the types: give {}", source_,
          wording_ == Wording::kCommandLine ? "--data or --inputs" : "them, or the config's data");
  check_export(file);
  OnnxSource source = OnnxSource::of(as_onnx(*model_, card_, true), source_);
  const OnnxInputs examples =
      inputs ? *inputs : example_images(OnnxImageInput(*source.model.mutable_graph()), card_, run, notice_);
  return convert_source(std::move(source), examples, file, options);
}

}  // namespace mezzo
