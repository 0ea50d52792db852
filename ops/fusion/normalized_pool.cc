#include "mezzo/ops/fusion/normalized_pool.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"

namespace mezzo {

Tensor normalize_in_max_pool(const MaxPoolCall& call) {
  const auto& [x, geometry] = call;
  const auto norm = bypass<BatchNormTask>(x);
  const auto& [rows, columns] = geometry;
  if (!norm || !norm->is_simple() || norm->epilogue.activation || !x.device().is_cuda() || rows.stride != 2 ||
      rows.size < 2 || rows.size > 3 || columns.size != rows.size || columns.stride != 2 ||
      columns.padding != rows.padding)
    return {};
  // It must read every element, as the norm's own kernel would, or it could miss an overflow.
  if (rows.end_of(rows.windows() - 1) < rows.length || columns.end_of(columns.windows() - 1) < columns.length)
    return {};

  const Shape shape{x.size(0), rows.windows(), columns.windows(), x.size(3)};
  const BackwardEpilogue epilogue{.x = Tensor::empty(shape, x.dtype(), x.device()),
                                  .coefficients = norm->coefficients,
                                  .relu_from_x = norm->epilogue.relu,
                                  .always_store = true};
  const NormalizedPool pooling{geometry, norm->x, Tensor::empty(shape, DType::kUInt8, x.device()), epilogue};
  const WorkScope forward(x.device());
  Tensor out;
  if_cuda(x.device(), [&](auto cuda) { out = pool_normalized(cuda, pooling); });
  return record(name_of(Op::kMaxPool), OverflowCheck::kWatches, out, {norm->x, norm->weight, norm->bias},
                [pooling, share = norm->share_of_row(), plain = norm->plain()](Gradients& gradients) {
                  if (gradients.start_recording()) {
                    const auto simpler = [&](const std::vector<Tensor>& inputs) {
                      return pool_on_tape(Op::kMaxPool, plain(inputs), pooling.geometry);
                    };
                    return gradients.set_as(plain.kept, simpler, gradients.of_output());
                  }
                  const WithSums g = through_epilogue(gradients.of_output(), pooling.epilogue);
                  const GradientSums sums = sums_to_finish(g, pooling.epilogue, share);
                  const WorkScope back(g.values.device());
                  if_cuda(g.values.device(), [&](auto cuda) {
                    finish_gradient_sums(cuda, sums);
                    if (gradients.wanted(0)) gradients.set(0, unpool_normalized(cuda, pooling, g.values, sums.terms));
                  });
                  gradients.set(1, sums.of_weight);
                  gradients.set(2, sums.of_bias);
                });
}

}  // namespace mezzo
