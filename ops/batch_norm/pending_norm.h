#pragma once

#include <memory>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/tensor/deferred.h"

namespace mezzo {

// A batch norm whose statistics are known but whose output is not yet written. An addition and a ReLU that follow it
// become part of it, so that all three take one pass forward and share their passes backward.
struct PendingNorm final : Deferred {
  Tensor compute() const override;

  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor coefficients;
  bool batch_statistics = true;
  Tensor addend;
  bool relu = false;
  std::weak_ptr<Node> node;  // its entry on the tape
};

// The result, on the tape.
Tensor submit(PendingNorm norm);

// relu(x) and x + addend; undefined unless x is a pending norm that can take them in.
Tensor absorb_relu(const Tensor& x);
Tensor absorb_add(const Tensor& x, const Tensor& addend);

// The recipe of x if it is a pending norm with no addend, which a kernel can apply as it reads. Else null.
std::shared_ptr<const PendingNorm> simple_norm_of(const Tensor& x);

}  // namespace mezzo
