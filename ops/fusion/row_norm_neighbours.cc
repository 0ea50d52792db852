// What joins the passes of a layer norm or an RMS norm: the residual sum before it, and the cast behind it.

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"

namespace mezzo {

// The matmul has the time to load the residual, and the norm then moves half the bytes.
HeldRowsCall::Result add_in_gemm_before_row_norm(const HeldRowsCall& call) {
  const Tensor& sum = call.norm.x;
  const std::optional<EpiloguePass> before = epilogue_of(sum);
  const TaskOf<GemmTask> gemm(before ? before->x : Tensor());
  if (!before || !gemm || before->x.impl().storage->readers > 1) return std::nullopt;
  // A norm that writes FP8 gains less than a short matmul loses.
  if (call.cast.is_wanted() && gemm->problem.inner < 4096) return std::nullopt;
  const Epilogue& epilogue = before->epilogue;
  if (!epilogue.residual.defined() || epilogue.scale.defined() || epilogue.bias.defined() ||
      sum.dtype() != before->x.dtype() || !can_add_to(*gemm, epilogue.residual))
    return std::nullopt;
  GemmTask task = *gemm;
  task.addend = epilogue.residual;
  note_checked(sum);
  {
    const auto label = gemm.as_its_op();
    materialize_as(sum, task.compute());
  }
  EpiloguePass check{sum};
  const WorkScope scope(sum.device());
  if_cuda(sum.device(), [&](auto cuda) { normalize_held_rows(cuda, call.norm, check, call.out, call.cast); });
  return check;
}

HeldRowsCall::Result add_in_row_norm(const HeldRowsCall& call) {
  RowNorm norm = call.norm;
  const Tensor sum = norm.x;
  std::optional<EpiloguePass> before = epilogue_of(sum);
  if (!before) return std::nullopt;
  before->out = norm.x = empty_like(sum);
  const WorkScope scope(sum.device());
  if_cuda(sum.device(), [&](auto cuda) { normalize_held_rows(cuda, norm, *before, call.out, call.cast); });
  note_checked(sum);
  if (node_of(sum)) materialize_as(sum, before->out);
  return before;
}

Tensor narrow_in_row_norm(const CastCall& call) {
  const TaskOf<RowNormTask> norm(call.x);
  if (!norm || norm->dtype != DType::kFloat32) return {};
  RowNormState& state = *norm->state;
  const auto label = norm.as_its_op();
  // A scale may yet follow the cast.
  if (state.is_rewritten && !state.norm.weight.defined())
    return add_node(make_node(RowNormTask{norm->state, call.dtype}, call.x.shape(), call.dtype, call.x.device(),
                              {Laziness::kOnTape}));
  const bool is_first = !norm->narrow.defined();
  if (is_first || norm->narrow.dtype() != call.dtype) norm->narrow = state.run(call.dtype);
  // Beside an FP32 stream, L2 has no room to hide backward's extra write. So that pays only for larger results.
  const bool is_wide = state.norm.x.dtype() == DType::kFloat32;
  if (is_first && (is_wide ? call.x.numel() >= execution().recompute_from / 2 : call.dtype == state.norm.x.dtype()))
    allow_recomputation(norm->narrow, norm->state);
  return lazy_copy(norm->narrow);
}

ScaleGradientCall::Result scale_gradients_from_row_norm(const ScaleGradientCall& call) {
  auto* known = by_product_of<ThroughScale>(call.dy);
  if (known == nullptr || !known->dx.defined() || !is_same(known->x, call.x) || !is_same(known->scale, call.scale) ||
      known->dx.dtype() != call.dtype)
    return std::nullopt;
  return std::exchange(*known, {});  // or dy would hold dx
}

}  // namespace mezzo
