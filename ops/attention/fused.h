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
  // All three come from one projection, whose gradient they then fill in.
  bool is_packed;
};

// The kernels for one shape. They never store the scores.
class FusedAttention {
 public:
  virtual ~FusedAttention() = default;

  struct Result {
    Tensor output;
    Tensor statistics;  // FP32, for each query
  };
  // Fills in the result or, given dy, the gradients, by the task's layouts. Of packed gradients, it may return the
  // partial sums that the projection's bias needs.
  virtual Tensor run(const FusedTask& task, const Result& result, const Tensor& dy,
                     const std::array<Tensor, 3>& gradients) const = 0;
  virtual std::string_view name() const = 0;
};

// Null if cuDNN has none; kernel_choices() then has its reason.
std::shared_ptr<const FusedAttention> cudnn_attention(Cuda, const FusedTask& task, bool with_backward);
// Null if the task does not fit. It takes a bias of one row, and finds by itself where causality leaves a query no key.
std::shared_ptr<const FusedAttention> own_attention(Cuda, const FusedTask& task, const Tensor& mask);

// Where `alive` is 0, this clears the output's row, and makes its statistics say that every weight is 0.
void clear_hidden_rows(Cuda, const FusedTask& task, const Tensor& alive, const FusedAttention::Result& result);

}  // namespace mezzo
