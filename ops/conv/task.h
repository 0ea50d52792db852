#pragma once

#include <array>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/kernels/strided.h"
#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

WithSums run_conv(const ConvTask& task);

// The task of a pending forward pass, or of a pending dgrad.
struct ConvPassTask {
  Tensor compute() const;
  // `variant` is the task with an epilogue.
  WithSums run(const ConvTask& variant) const;
  // Three quarters of it are zeros.
  bool is_sparse_gradient() const { return task.pass == ConvPass::kInputGradient && task.geometry.is_pointwise(2); }

  ConvTask task;
  // Of a dgrad: a pending tensor that is computed right behind it.
  Tensor follower;
};

// Sets input 0's gradient to that pass, put off.
void send_to_input(ConvTask task, Gradients& gradients, const Tensor& follower = {});

// Each pass computes one of these from the other two, and so do its own gradients. They are a tape entry's inputs too.
enum class ConvOperand : uint8_t { kInput, kFilters, kOutput };
Tensor recorded_pass(ConvTask task, ConvOperand result, std::array<Tensor, 3> operands);
void send_between_operands(const ConvTask& task, ConvOperand result, Gradients& gradients);

// Where a pointwise convolution's input has the pixels that it reads.
Layout pixels_read_by(const ConvGeometry& geometry);

// For patterns: the op, after its casts and padding and before its bias. Its result is on the tape.
struct ConvCall {
  using Result = Tensor;

  Tensor x;
  Tensor weight;
  ConvGeometry geometry;
};

}  // namespace mezzo
