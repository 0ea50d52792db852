#pragma once

#include <functional>

#include <array>
#include <optional>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/softmax/kernels.h"

namespace mezzo {

struct AttentionRule {
  bool causal;
  int64_t diagonal;  // the last key that the first query sees, if it is causal
  float scale;
  float dropout;
  Tensor key;        // of the dropout's draws
  Tensor positions;  // optional: int32, as in AttentionOptions, and only with no mask and no dropout
};

// Its four tensors are its inputs on the tape.
struct AttentionTask {
  Tensor queries;
  Tensor keys;
  Tensor values;
  // Optional, of four axes. If the batch is a multiple of the first, it goes through that again and again.
  Tensor mask;
  AttentionRule rule;
  bool mask_is_learned;
};

// attention(), with the key of its dropout's draws if one has been drawn already.
Tensor attention_with_key(const Tensor& queries, const Tensor& keys, const Tensor& values,
                          const AttentionOptions& options, const Tensor& key);

// For patterns, which give other tensors on the tape with the same values.
struct AttentionInputsCall {
  using Result = std::optional<std::array<Tensor, 3>>;

  std::array<Tensor, 3> inputs;  // queries, keys and values
};

struct AttentionPass {
  Tensor output;
  std::function<void(Gradients&)> backward;
};

// Call these inside an OpInterior.

// Each step is FP32, and is stored. The weights, the output and the scores' gradient round as in the fused kernels, so
// that both overflow alike.
AttentionPass attend_in_steps(const AttentionTask& task, bool tf32);
// It stores no scores. The output is undefined if no kernel can do it.
AttentionPass attend_fused(const AttentionTask& task, bool with_backward);

// The task's mask and causality as a bias of the queries' type, whose first axis is the batch's size or 1.
SplitMask split_with_causality(const AttentionTask& task, int64_t multiple);

// Keys or values with that many heads, and the way back.
Tensor with_heads(const Tensor& x, int64_t heads);
Tensor summed_over_groups(const Tensor& gradient, const Shape& shape);

}  // namespace mezzo
