#pragma once

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/optim/kernels.h"

namespace mezzo {

// The last gradients that each parameter was sent. A GPU's step reads them where they are, which spares it adding to
// the totals and clearing them. They are pending on the totals, so any other reader has them added first.
class UnaddedGradients final : private LeafSink {
 public:
  explicit UnaddedGradients(const ModelState& model);

  // As mezzo::backward(). The result expires once they have been added.
  static std::weak_ptr<const UnaddedGradients> backward(const ModelState& model, BackwardTarget target,
                                                        const Tensor& loss, const Tensor& seed);

  Tensor add() const;
  const GradientTerms& terms() const { return terms_; }

 private:
  void expect(const Node&) override {}
  void deliver(const Node& leaf, const Tensor& gradient) override;

  Tensor totals_;  // the model's memory in a storage of its own, or the node would hold its own holder
  Tensor reached_;
  GradientTerms terms_;
  std::vector<Accumulation> others_;
};

}  // namespace mezzo
