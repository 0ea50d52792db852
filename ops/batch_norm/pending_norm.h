#pragma once

#include <memory>
#include <optional>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/tensor/deferred.h"
#include "mezzo/ops/batch_norm/kernels.h"

namespace mezzo {

// A batch norm whose statistics are known but whose output is not yet written. A drop of samples, an addition and a
// ReLU that follow it become part of it, or else another activation, so that all take one pass forward and share their
// passes backward.
struct PendingNorm final : SampleSource {
  Tensor compute() const override;
  Tensor absorb(const Tensor& result, const Epilogue& step) const override;
  bool scale_unstored(const SampleScaling& scaling, const Tensor& out) const override;
  bool sum_unstored(const Tensor& result, const Tensor& other, float factor, const Tensor& out) const override;
  bool is_simple() const { return !epilogue.residual.defined() && !epilogue.drop.defined(); }
  bool is_linear() const { return is_simple() && !epilogue.relu && !epilogue.activation; }
  double share_of_row() const {
    return batch_statistics ? static_cast<double>(x.size(-1)) / static_cast<double>(x.numel()) : 0;
  }

  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor coefficients;
  bool batch_statistics = true;
  Epilogue epilogue;
  std::weak_ptr<Node> node;  // its entry on the tape
};

// A producer that may take on a norm by the batch's statistics, and then never stores its own result.
class NormProducer : public Producer {
 public:
  // The norm of `statistics.x`, which is that result, on the tape. Undefined if it declines.
  virtual Tensor absorb_norm(const Statistics& statistics) const = 0;
};

// The norm that stores its input. With `measures`, it goes by the batch's statistics.
Tensor norm_of_stored(Statistics statistics, bool measures);

// The result, on the tape.
Tensor submit(PendingNorm norm);

// A copy of x's recipe, if it is a pending norm, for an op that goes on the tape beside x's own entry.
std::optional<PendingNorm> bypass(const Tensor& x);

// g and its sums, from the kernel that makes dy if it can.
WithSums gated_gradient(Tensor dy, Gate gate);

GradientSums sums_to_finish(const WithSums& g, const Gate& gate, double share_of_row);
// Sets the gradients of x, the weight and the bias, which are inputs 0 to 2.
void send_through_norm(const WithSums& g, const Gate& gate, double share_of_row, Gradients& gradients,
                       const SampleDrop& drop = {});

// The recipe of x if it is a simple pending norm, which a kernel can apply as it reads. Else null.
std::shared_ptr<const PendingNorm> simple_norm_of(const Tensor& x);

}  // namespace mezzo
