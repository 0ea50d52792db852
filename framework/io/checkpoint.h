#pragma once

#include <set>

#include <limits>
#include "mezzo/framework/io/safetensors.h"
#include "mezzo/framework/optim/optimizer.h"

namespace mezzo {

// What train() needs, beside the optimizer's count of steps, to go on where it was.
struct Bookmark {
  // The optimizer's totals when the current epoch began.
  int64_t updates_before_epoch = 0;
  double loss_before_epoch = 0;
  // No step has run since the last validation.
  bool validated = true;
  // Of the validation's Evaluation::score(), for early stopping.
  double best_score = -std::numeric_limits<double>::max();
  int64_t epochs_without_gain = 0;
  // The loss has blown up, and has not come back.
  bool blown_up = false;
};

// Names of tensors.
struct RestoreReport {
  std::vector<std::string> missing;     // the model's, which the file has not
  std::vector<std::string> left_over;   // the file's, which the model has not
  std::vector<std::string> mismatched;  // those that both have, in other shapes
};

// A model's state in host memory, under PyTorch's names and in its layouts. It belongs to no device or precision.
class Checkpoint {
 public:
  static constexpr int kFormatVersion = 3;

  // The FP32 masters and buffers, as PyTorch's load_state_dict() takes them, and the promotions.
  explicit Checkpoint(const Module& model);
  // Also the optimizer, the scaler and this thread's random state. Of the frozen weights under LoRA's adapters it holds
  // only checksums, so they must be in the model that it is restored to.
  Checkpoint(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark = {});

  // Several in one file, such as a generator's and a critic's. Each one's tensors are under its name and a slash.
  explicit Checkpoint(const std::map<std::string, Checkpoint>& parts);
  // Throws InvalidInput if it has no such part.
  Checkpoint part(const std::string& name) const;

  // Mezzo's own file, whose checksums must hold, or another's weights. Throws InvalidInput with the file and the cause.
  static Checkpoint load(const std::filesystem::path& path);
  // Whole or not at all, even across a power cut.
  void save(const std::filesystem::path& path) const;

  // If the model or optimizer does not match, these throw InvalidInput with the tensor's name, and change nothing.
  void restore(Module& model) const;
  Bookmark restore(Module& model, Optimizer& optimizer) const;

  // As load_state_dict(strict=False): it restores what fits, and leaves the rest of the model as it is.
  RestoreReport restore_matching(Module& model) const;

  bool has_optimizer() const;
  StepStatus status() const;

  // A floating-point tensor as FP32 on the CPU, in Mezzo's layout; and back. Four axes are a filter's, unless the
  // checkpoint was made from a model in which they are not.
  Tensor get(const std::string& name) const;
  void set(const std::string& name, const Tensor& tensor);

  // What errors call it.
  std::string source = "the checkpoint";
  std::map<std::string, StoredTensor> tensors;
  // Yours to add to, in UTF-8. Keys that start with "mezzo." are taken.
  std::map<std::string, std::string> metadata;

 private:
  friend class RunFolder;
  friend class TrainingRun;

  struct Target;
  struct Copy {
    std::string name;
    Tensor tensor;
    bool is_filter;
  };

  Checkpoint() = default;
  // With `may_wait`, a small state is only copied on its GPU, so that training can go on at once. Any thread may then
  // call fetch_copies(), until which those tensors are missing.
  Checkpoint(const Module& model, const Optimizer* optimizer, const Bookmark& bookmark, bool may_wait);
  void fetch_copies();

  bool is_filter(const std::string& name) const;
  Shape shape_read(const std::string& name, bool as_filter) const;
  Tensor read(const std::string& name, bool as_filter) const;
  void write(const std::string& name, const Tensor& tensor, bool as_filter);
  static std::vector<Target> targets_of(const Module& model, const Optimizer* optimizer,
                                        const std::vector<int64_t>& counts = {}, bool reads = false);
  RestoreReport restore_weights(Module& model, bool strict) const;
  RestoreReport copy_into(const Module& model, std::vector<Target> targets, bool with_optimizer, bool strict) const;

  std::vector<Copy> copies_;
  // Those of four axes that lie as they are in the model.
  std::set<std::string> no_filters_;
  bool is_foreign_ = false;  // so it does not say which they are
};

}  // namespace mezzo
