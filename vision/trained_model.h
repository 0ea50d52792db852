#pragma once

#include "mezzo/framework/run/model_card.h"
#include "mezzo/framework/train/evaluate.h"
#include "mezzo/vision/run_config.h"

namespace mezzo {

struct Classification {
  std::string file;
  // Of the likeliest class.
  std::string name;
  int64_t index = 0;
  float probability = 0;
  std::vector<float> probabilities;  // in the order of the card's classes
  bool widened = false;              // its batch overflowed, and ran again in FP32
};

struct Assessment {
  Evaluation evaluation;
  std::string data;                  // its name
  std::vector<std::string> skipped;  // as in a Dataset
  std::optional<Blame> blame;        // for a loss that is not finite
};

// A checkpoint of a model in the registry, or another's weights of one, in evaluation mode:
//
//   TrainedModel("runs/flowers/best.safetensors").classify("rose.jpg").name
class TrainedModel {
 public:
  // It runs as it was trained, but for the fields of `changes`; a file with no config runs in FP32.
  explicit TrainedModel(const std::filesystem::path& checkpoint, const RunConfig& changes = {},
                        Wording wording = Wording::kLibrary);

  // JPEG or PNG files. These throw InvalidInput for one that cannot be read, and Diverged as infer() does.
  Classification classify(const std::filesystem::path& file) const;
  void classify(const std::vector<std::string>& files, const std::function<void(const Classification&)>& use) const;

  // On the config's data. Of the data that it was trained on, only what was held out counts.
  Assessment assess(const std::function<void(const std::string&)>& on_notice = {}) const;

  // FILE.safetensors for PyTorch, or FILE.onnx.
  void export_to(const std::filesystem::path& file) const;

  const ModelCard& card() const { return card_; }
  Module& model() const { return *model_; }

 private:
  // The images in order, prepared as the model's validation was.
  Loader loader_of(ImageSet images) const;

  RunConfig config_;
  Wording wording_;
  std::optional<std::string> trained_on_;  // the run's `data`, where the file says
  ModelCard card_;
  std::shared_ptr<Module> model_;
};

}  // namespace mezzo
