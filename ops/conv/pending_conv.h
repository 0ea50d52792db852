#pragma once

#include "mezzo/framework/kernels/strided.h"
#include "mezzo/ops/batch_norm/pending_norm.h"
#include "mezzo/ops/conv/kernels.h"

namespace mezzo {

WithSums run_conv(const ConvTask& task);

// A pass that waits to see whether a batch norm wants sums of its result, or needs no stored result at all.
struct PendingConv final : NormProducer {
  explicit PendingConv(ConvTask of, Tensor input = {}, Tensor filters = {})
      : task(std::move(of)), x(std::move(input)), weight(std::move(filters)) {}

  Tensor compute() const override;
  std::optional<WithSums> compute_with_moments(const Tensor& result) const override;
  std::optional<WithSums> compute_through(const Gate& gate) const override;
  Tensor absorb_norm(const Statistics& statistics) const override;

  ConvTask task;
  // Of a forward pass: its operands on the tape, and its own entry.
  Tensor x;
  Tensor weight;
  std::weak_ptr<Node> node;
  // Of an input's gradient: a deferred tensor that is computed right behind it.
  Tensor follower;
};

// Sets input 0's gradient to that pass, put off.
void send_to_input(ConvTask task, Gradients& gradients, const Tensor& follower = {});

// Where a pointwise convolution's input has the pixels that it reads.
Layout pixels_read_by(const ConvGeometry& geometry);

}  // namespace mezzo
