#pragma once

#include <map>
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/optim/optimizer.h"

namespace mezzo {

// Everything that a skipped step must leave alone, byte for byte.
class StateSnapshot {
 public:
  StateSnapshot(const Module& model, const Optimizer& optimizer);
  // Of a model that has no optimizer, such as a teacher.
  explicit StateSnapshot(const Module& model);

  // The parts that differ, by name.
  std::vector<std::string> differences(const StateSnapshot& other) const;

 private:
  void add(const std::string& name, const Tensor& tensor);

  std::map<std::string, std::vector<uint8_t>> parts_;
};

struct GradientError {
  std::string parameter;
  double error = 0;  // relative to the size of the parameter's gradient; NaN if either side is not finite
};

// Holds each parameter's gradient against central differences, in FP32 and along seeded directions. Changes nothing.
std::vector<GradientError> gradient_errors(Module& model, const BatchLoss& loss, float step = 1e-2F);

}  // namespace mezzo
