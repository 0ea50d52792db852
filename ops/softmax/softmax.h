#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Over the last axis. The result is FP32, whatever the input.
Tensor softmax(const Tensor& logits);

// Its logarithm, which stays finite where a probability is too small for FP32.
Tensor log_softmax(const Tensor& logits);

// A mask is added to the logits, and broadcasts. An entry of this or less hides its position altogether:
// it is what BF16 makes of -10000, the mildest value in common use.
inline constexpr float kMasked = -9984;
// A row that is hidden throughout gives zeros.
Tensor masked_softmax(const Tensor& logits, const Tensor& mask);

// A row with this label counts for nothing.
inline constexpr int32_t kIgnoredLabel = -1;

struct CrossEntropyOptions {
  float label_smoothing = 0;
  // Ignored as well as -1, which fills up a loader's last batch. PyTorch's data uses -100.
  int32_t ignored_label = kIgnoredLabel;
  // The sum over the rows, instead of their mean.
  bool sum = false;
};

// The mean loss of logits [..., classes], as an FP32 scalar. The labels are integers [...], or each class's
// probability as floating-point [..., classes]. A label that is no class makes the loss NaN, because the device
// cannot throw. `class_weights` is an FP32 vector; as in PyTorch, the mean over integer labels is then weighted.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels, const CrossEntropyOptions& options = {},
                     const Tensor& class_weights = {});

// What that mean divides by, over the number of rows: the weight for Optimizer::backward() with which batches of one
// size add up to the gradient of one large batch.
Tensor counted_share(const Tensor& labels, const CrossEntropyOptions& options = {}, const Tensor& class_weights = {});

}  // namespace mezzo
