#pragma once

#include <optional>
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/ops/batch_norm/kernels.h"

namespace mezzo {

// A batch norm of simpler ops, for gradients(). `inputs` start with x, the weight and the bias.
struct PlainNorm {
  Tensor operator()(const std::vector<Tensor>& inputs) const;

  std::vector<Tensor> kept;  // those inputs
  Tensor coefficients;
  std::optional<float> epsilon;  // if it goes by the batch's statistics
  std::optional<Op> activation;
};

// The pass that writes a batch norm's output, once its statistics are known. It has an epilogue, which shares its
// passes backward too: a drop of samples, an addition and a ReLU, or else another activation.
struct BatchNormTask {
  Tensor compute() const { return run().values; }
  Normalized run() const;

  bool is_simple() const { return !epilogue.residual.defined() && !epilogue.drop.defined(); }
  bool is_linear() const { return is_simple() && !epilogue.relu && !epilogue.activation; }
  double share_of_row() const {
    return batch_statistics ? static_cast<double>(x.size(-1)) / static_cast<double>(x.numel()) : 0;
  }
  // Without the mask of a ReLU behind an addend.
  BackwardEpilogue backward_epilogue() const;
  // Up to its activation, or a ReLU that follows at once.
  PlainNorm plain() const;
  // Its inputs on the tape.
  std::vector<Tensor*> inputs() { return {&x, &weight, &bias, &epilogue.residual}; }

  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor coefficients;
  bool batch_statistics = true;
  float epsilon = 0;
  Epilogue epilogue;
};

// It also computes x.
WithSums with_moments(const Tensor& x);

// With `measures`, it goes by the batch's statistics.
BatchNormTask prepare_norm(Statistics statistics, bool measures);

// The result, on the tape.
Tensor submit(const BatchNormTask& norm);

// dy times the ReLU's mask that the epilogue has, on the tape.
Tensor recorded_through_mask(const Tensor& dy, const BackwardEpilogue& epilogue);

// g and its sums.
WithSums through_epilogue(Tensor dy, BackwardEpilogue epilogue);
GradientSums sums_to_finish(const WithSums& g, const BackwardEpilogue& epilogue, double share_of_row);
// Sets the gradients of x, the weight and the bias, which are inputs 0 to 2.
void send_through_norm(const WithSums& g, const BackwardEpilogue& epilogue, double share_of_row, Gradients& gradients,
                       const SampleDrop& drop = {});

// What batch norm offers to the patterns.

// The whole op, by the batch's statistics. Its result is on the tape.
struct BatchNormCall : Statistics {
  using Result = Tensor;
};

// The sums of x, which it may leave a view with longer rows, and then finish_statistics().
struct StatisticsCall : Statistics {
  using Result = Tensor;
};

// sum_moments(), which also computes x.
struct MomentsCall {
  using Result = std::optional<WithSums>;

  Tensor x;
};

// run_backward_epilogue().
struct BackwardEpilogueCall {
  using Result = std::optional<WithSums>;

  Tensor dy;
  BackwardEpilogue epilogue;
};

}  // namespace mezzo
