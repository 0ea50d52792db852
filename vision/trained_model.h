#pragma once

#include "mezzo/framework/train/evaluate.h"
#include "mezzo/models/conversion/conversion.h"
#include "mezzo/models/registry.h"
#include "mezzo/vision/assessment.h"
#include "mezzo/vision/run_config.h"

namespace mezzo {

struct Classification {
  // The places of the `count` likeliest classes, in that order.
  std::vector<int64_t> top(int64_t count) const;

  std::string file;
  // Of the likeliest class.
  std::string name;
  int64_t index = 0;
  float probability = 0;
  std::vector<float> probabilities;  // in the order of the card's classes
  bool widened = false;              // its batch overflowed, and ran again in FP32
  std::vector<float> features;       // what the head reads
};

struct ClassifyOptions {
  // Only with this can weights that have no head be used.
  bool features = false;
  // With this, a file that cannot be read is passed over.
  std::function<void(const std::string& cause)> on_unreadable;
};

struct AssessOptions {
  // Average the logits of each image and of its mirror image, even if the run's validation did not. A model that
  // tells the two apart is spared that.
  bool mirrors = false;
  // As in DatasetOptions.
  std::optional<DataPart> part;
};

// A checkpoint of a model in the registry, or another's weights of one, in evaluation mode:
//
//   TrainedModel("runs/flowers/best.safetensors").classify("rose.jpg").name
class TrainedModel {
 public:
  // `source` is as for PretrainedWeights::load(). It runs as it was trained, but for the fields of `changes`. Another's
  // weights run in FP32, or on a GPU in FP16 if they come with a config.json.
  explicit TrainedModel(const std::filesystem::path& source, const RunConfig& changes = {},
                        Wording wording = Wording::kLibrary, std::function<void(const std::string&)> on_notice = {});

  // These throw InvalidInput for a file that cannot be read, and Diverged as infer() does.
  Classification classify(const std::filesystem::path& file) const;
  void classify(const std::vector<std::string>& files, const std::function<void(const Classification&)>& use,
                const ClassifyOptions& options = {}) const;

  // On the config's data. Of the data that it was trained on, wherever that lies now, only what was held out counts.
  Assessment assess(const AssessOptions& options = {}) const;
  // One self-contained HTML page, with the learning curves if the checkpoint lies in its run's folder.
  std::string page_of(const Assessment& assessment) const;
  // How much each part of one of the images speaks for a class, from 0 to 1, as [rows, columns]. Undefined for a
  // model that keeps no map of the image.
  Tensor heat_map(const ImageSet& images, int64_t image, int64_t class_index) const;

  // FILE.safetensors for PyTorch, or FILE.onnx.
  void export_to(const std::filesystem::path& file) const;
  // FILE.onnx in mixed precision, as convert_onnx() makes it, for images of any size if the network allows. Without
  // inputs, it takes images of the config's data.
  Conversion convert_to(const std::filesystem::path& file, const ConversionOptions& options = {},
                        const std::optional<OnnxInputs>& inputs = {}) const;
  Counterpart counterpart() const;

  const ModelCard& card() const { return card_; }
  Module& model() const { return *model_; }

 private:
  // The images in order, prepared as the model's validation was.
  Loader loader_of(ImageSet images, const decltype(LoaderOptions::on_unreadable)& on_unreadable = {}) const;
  Dataset load_unseen(std::optional<DataPart> part) const;
  void require_head() const;
  void check_export(const std::filesystem::path& file) const;

  std::string source_;
  RunConfig config_;
  Wording wording_;
  std::function<void(const std::string&)> notice_;
  std::optional<std::string> trained_on_;  // the run's `data`, where the file says
  ModelCard card_;
  std::shared_ptr<Module> model_;
};

}  // namespace mezzo
