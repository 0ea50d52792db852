#pragma once

#include <array>
#include <memory>

#include "mezzo/framework/graph/views.h"
#include "mezzo/ops/attention/task.h"

namespace mezzo {

// Each view is [batch, heads, length, width], with whole packs along the last axis.
struct FusedTask {
  int64_t batch() const { return inputs[0].shape[0]; }
  int64_t heads() const { return inputs[0].shape[1]; }
  int64_t queries() const { return inputs[0].shape[2]; }
  int64_t keys() const { return inputs[1].shape[2]; }
  int64_t width() const { return inputs[0].shape[3]; }

  std::array<View, 3> inputs;  // queries, keys and values
  Layout of_output;            // and of its gradient
  // With no base. Those of shared keys and values may have more heads, which are yet to be added up.
  std::array<View, 3> of_gradients;
  // Optional: [period, heads or 1, queries or 1, keys or more], of their type. For cuDNN the period is 1 or the batch.
  Tensor bias;
  AttentionRule rule;
  bool bias_is_learned;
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
  // FP32 partial sums.
  struct Sums {
    // Optional: of each gradient that is laid out by position, or of all three if they are packed. A projection's bias
    // needs them.
    std::array<Tensor, 3> of_columns;
    Tensor of_bias;  // [parts, period, heads, queries, keys], if it is learned
  };
  // Fills in the result or, given dy, the gradients, by the task's layouts.
  virtual Sums run(const FusedTask& task, const Result& result, const Tensor& dy,
                   const std::array<Tensor, 3>& gradients) const = 0;
  // Of so many heads of queries, it adds up the gradients of the keys and values that they share.
  virtual int64_t heads_together(const FusedTask&) const { return 1; }
  virtual std::string_view name() const = 0;
};

// Null if cuDNN has none; kernel_choices() then has its reason.
std::shared_ptr<const FusedAttention> cudnn_attention(Cuda, const FusedTask& task, bool with_backward);
// Null if the task does not fit. Both take any bias, and find by themselves where a query sees no key.
std::shared_ptr<const FusedAttention> short_attention(Cuda, const FusedTask& task);
std::shared_ptr<const FusedAttention> warpgroup_attention(Cuda, const FusedTask& task);

// Where `alive` is 0, this clears the output's row, and makes its statistics say that every weight is 0.
void clear_hidden_rows(Cuda, const FusedTask& task, const Tensor& alive, const FusedAttention::Result& result);

}  // namespace mezzo
