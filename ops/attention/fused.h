#pragma once

#include <array>
#include <memory>

#include "mezzo/ops/shape/views.h"

namespace mezzo {

// Each view is [batch, heads, length, width], with whole packs along the last axis.
struct FusedTask {
  std::array<View, 3> inputs;  // queries, keys and values
  Layout of_output;            // and of its gradient
  std::array<Layout, 3> of_gradients;
  Tensor bias;  // [batch or 1, heads or 1, queries or 1, keys or more], of their type; optional
  bool causal;
  float scale;
  float dropout;
  Tensor key;  // of the dropout's draws
};

// cuDNN's kernels for one shape. They never store the scores.
class FusedAttention {
 public:
  virtual ~FusedAttention() = default;

  struct Result {
    Tensor output;
    Tensor statistics;
  };
  virtual Result forward(const FusedTask& task) const = 0;
  // Into those tensors, by the task's layouts.
  virtual void backward(const FusedTask& task, const Result& result, const Tensor& dy,
                        const std::array<Tensor, 3>& gradients) const = 0;
};

// Null if cuDNN has none. kernel_choices() then has its reason.
std::shared_ptr<const FusedAttention> fused_attention(Cuda, const FusedTask& task, bool with_backward);

// Where `alive` is 0, this clears the output's row, and makes its statistics say that every weight is 0.
void clear_hidden_rows(Cuda, const FusedTask& task, const Tensor& alive, const FusedAttention::Result& result);

}  // namespace mezzo
