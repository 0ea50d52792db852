#pragma once

#include <functional>
#include <optional>

#include <cmath>
#include "mezzo/framework/data/loader.h"
#include "mezzo/framework/module/module.h"
#include "mezzo/framework/numerics/blame.h"

namespace mezzo {

// The mean loss of a batch, as an FP32 scalar. Rows labelled -1 count for nothing.
using LossFunction = std::function<Tensor(const Tensor& outputs, const Tensor& labels)>;

struct ClassScore {
  int64_t images = 0;   // of this class
  int64_t guesses = 0;  // images that were taken for it
  int64_t right = 0;
  // In percent, like those below; NaN but for a class that has images, where an image may have several.
  double average_precision = NAN;

  // NaN with no guess, and with no image.
  double precision() const { return 100 * static_cast<double>(right) / static_cast<double>(guesses); }
  double recall() const { return 100 * static_cast<double>(right) / static_cast<double>(images); }
};

struct Evaluation {
  double top1 = 0;  // percent; NaN unless the labels are classes
  double loss = 0;
  int64_t images = 0;
  std::optional<int64_t> first_bad_batch;  // whose loss is not finite, even in FP32
  int64_t widened_batches = 0;             // which overflowed, and ran again in FP32
  // In percent. The first is NaN under 6 classes, and the last unless an image may have several.
  double top5 = NAN;
  double balanced_accuracy = NAN;  // the mean recall of the classes that have images
  double mean_ap = NAN;
  // With several labels to an image, a class is guessed where its logit is above 0.
  std::vector<ClassScore> classes;

  // The higher, the better: the accuracy, or else the mean average precision, or else the loss, negated.
  double score() const { return std::isfinite(top1) ? top1 : std::isfinite(mean_ap) ? mean_ap : -loss; }
};

// Gets each batch's outputs once, in any order.
using OutputWatcher = std::function<void(int64_t batch, const std::vector<float>& outputs)>;

// Gives a batch's outputs in place of model(inputs), such as a mean over several views of them.
using Answering = std::function<Tensor(Module& model, const Tensor& inputs)>;

// Puts a model in evaluation mode, and each module back in its own mode afterwards.
class [[nodiscard]] EvaluationMode {
 public:
  explicit EvaluationMode(Module& model);
  ~EvaluationMode();
  EvaluationMode(const EvaluationMode&) = delete;
  EvaluationMode& operator=(const EvaluationMode&) = delete;

 private:
  std::vector<std::pair<Module*, bool>> modes_;
};

// One epoch of a loader that does not shuffle, with the model in evaluation mode. Each image counts once.
// With a group, each rank gives its shard, and gets the result of all but for `first_bad_batch`.
Evaluation evaluate(Module& model, BatchSource& loader, const LossFunction& loss, const Group& group = {},
                    const OutputWatcher& watcher = {}, const Answering& answering = {});

// The same for a loss that runs the model itself. Only `loss` and `images` are measured.
Evaluation evaluate(Module& model, BatchSource& loader, const LossOfBatch& loss, const Group& group = {});

struct Inference {
  Tensor outputs;
  bool widened = false;  // the model's own precision overflowed, so these come from FP32
};

// The model's outputs in evaluation mode, never those of a pass that overflowed. It waits for the device, and throws
// Diverged with the blame if they are not finite in FP32 either.
Inference infer(Module& model, const Tensor& inputs, Wording wording = Wording::kLibrary);
// Likewise for a function that runs the model, and gives several tensors.
std::vector<Tensor> infer_all(Module& model, const std::function<std::vector<Tensor>()>& run,
                              Wording wording = Wording::kLibrary);

}  // namespace mezzo
