#pragma once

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
};

// A model's state in host memory, under torchvision's names and in its layouts. It belongs to no device or precision.
class Checkpoint {
 public:
  static constexpr int kFormatVersion = 1;

  // The FP32 masters and running statistics, as PyTorch's load_state_dict() takes them.
  explicit Checkpoint(const Module& model);
  // Also the optimizer, the scaler and this thread's random state.
  Checkpoint(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark = {});

  // Mezzo's own file, whose checksums must hold, or another's weights. Throws InvalidInput with the file and the cause.
  static Checkpoint load(const std::filesystem::path& path);
  // Whole or not at all, even across a power cut.
  void save(const std::filesystem::path& path) const;

  // If the model or optimizer does not match, these throw InvalidInput with the tensor's name, and change nothing.
  void restore(Module& model) const;
  Bookmark restore(Module& model, Optimizer& optimizer) const;

  bool has_optimizer() const;
  StepStatus status() const;

  // A floating-point tensor as FP32 on the CPU, in Mezzo's layout; and back.
  Tensor get(const std::string& name) const;
  void set(const std::string& name, const Tensor& tensor);

  // What errors call it.
  std::string source = "the checkpoint";
  std::map<std::string, StoredTensor> tensors;
  // Yours to add to, in UTF-8. Keys that start with "mezzo." are taken.
  std::map<std::string, std::string> metadata;

 private:
  Checkpoint() = default;
};

}  // namespace mezzo
