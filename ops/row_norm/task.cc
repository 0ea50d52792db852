#include "mezzo/ops/row_norm/task.h"

#include "mezzo/framework/amp/layer_sites.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

bool holds_rows(const Tensor& x) { return x.device().is_cuda() && can_hold_rows(x.size(-1)); }

bool may_be_cast_to_fp8(const Tensor& x) {
  return x.dtype() == DType::kFloat16 && holds_rows(x) &&
         precision_by(thread_context().policy, precision_of(Op::kLinear)).first == Precision::kFp8;
}

Tensor in_one_pass(const RowNorm& norm, const ThroughScale& branch, RowGradients work, Gradients& gradients) {
  const int64_t width = norm.x.size(-1);
  if (branch.x.defined() && norm.x.dtype() == DType::kFloat32 && is_half(work.dy.dtype()) &&
      work.dy.dtype() == branch.x.dtype() && width <= kWidestWithBranch)
    work.branch = {branch.x, branch.scale, empty_like(branch.x)};
  materialize(work.dy);
  if (work.earlier.defined()) materialize(work.earlier);
  Tensor parts;
  if_cuda(norm.x.device(), [&](auto cuda) {
    const WorkScope scope(norm.x.device());
    parts = send_held_rows_back(cuda, norm, work);
  });
  if (gradients.wanted(1)) gradients.set(1, totals_of({parts, 0}, {width}));
  if (gradients.wanted(2)) gradients.set(2, totals_of({parts, 1}, {width}));
  if (parts.size(1) == 2) return work.dx;
  work.branch.sums = {parts, 2};
  if (!work.branch.x.defined()) return with_sums(work.dx, work.branch.sums);
  attach(work.dx, work.branch);
  return work.dx;
}

Tensor in_steps(const RowNorm& norm, const RowGradients& work, Gradients& gradients) {
  const int64_t width = norm.x.size(-1);
  dispatch(norm.x.device(), [&](auto backend) {
    row_norm_gradient(backend, norm, work.dy, work.dx);
    if (work.earlier.defined()) add_tensors(backend, work.earlier, work.dx, work.dx);
    if (work.normalized.defined()) normalize_rows(backend, norm, work.normalized);
    if (!gradients.wanted(1)) return;
    const int64_t count = std::min<int64_t>(ceil_div(norm.x.numel() / width, 16), 1024);
    const Tensor parts = Tensor::empty({count, width}, DType::kFloat32, norm.x.device());
    row_norm_weight_parts(backend, norm, work.dy, parts);
    gradients.set(1, sum_to_shape(parts, {width}));
  });
  if (gradients.wanted(2)) gradients.set(2, sum_to_shape(work.dy, {width}));
  return work.dx;
}

// Memory for its recomputed result, which backward must fill; undefined if nothing is about to read that.
Tensor claim_recomputed(const RowNormState& state) {
  for (const Tensor& expected : expected_reads()) {
    const TaskOf<RowNormTask> task(expected);
    if (!task || task->state.get() != &state) continue;
    materialize_as(expected, empty_like(expected));
    return expected;
  }
  return {};
}

}  // namespace

void RowNormState::run_into(const Tensor& out, const Fp8Cast& cast) {
  // The kernels narrow FP32, and otherwise keep the type.
  RowNorm own = norm;
  if (out.defined() && out.dtype() != norm.x.dtype()) own.x = converted(norm.x, DType::kFloat32);
  const Device device = own.x.device();
  if (!holds_rows(own.x)) {
    dispatch(device, [&](auto backend) { normalize_rows(backend, own, out); });
  } else if (const std::optional<EpiloguePass> before = fused(HeldRowsCall{own, out, cast})) {
    if (on_tape && before->epilogue.scale.defined() && !before->epilogue.bias.defined())
      branch = {before->x, before->epilogue.scale};
  } else {
    materialize(own.x);
    const WorkScope scope(device);
    if_cuda(device, [&](auto cuda) { normalize_held_rows(cuda, own, {}, out, cast); });
  }
  has_run = true;
}

Tensor RowNormState::run(DType dtype) {
  Tensor out = Tensor::empty(norm.x.shape(), dtype, norm.x.device());
  run_into(out);
  return out;
}

Tensor plain_row_norm(Op op, const std::vector<Tensor>& inputs, float epsilon, int64_t groups) {
  const Shape& shape = inputs[0].shape();
  Tensor x = cast(inputs[0], DType::kFloat32);
  x = reshape(x, groups > 0 ? Shape{shape[0], -1, groups, shape.back() / groups} : Shape{-1, 1, 1, shape.back()});
  // Sums, since means would be taken for the op again.
  const auto total = [](const Tensor& each) { return sum_along(sum_along(each, 3, true), 1, true); };
  const auto count = static_cast<float>(x.size(1) * x.size(3));
  if (op == Op::kLayerNorm) x = x - total(x) / count;
  x = op == Op::kL2Normalize ? x / clamp(sqrt(total(x * x)), epsilon, INFINITY)
                             : x * rsqrt(total(x * x) / count + epsilon);
  x = reshape(x, shape);
  if (inputs[1].defined()) x = x * inputs[1];
  return inputs[2].defined() ? x + inputs[2] : x;
}

void RowNormState::send_back(Gradients& gradients) {
  if (gradients.start_recording()) {
    const auto simpler = [&](const std::vector<Tensor>& inputs) {
      return plain_row_norm(norm.rule.op, inputs, norm.rule.epsilon);
    };
    return gradients.set_as({norm.x, norm.weight, norm.bias}, simpler, gradients.of_output());
  }
  if (!has_run) run(norm.x.dtype());
  Tensor dy = before_widening(gradients.of_output());
  if (is_half(norm.x.dtype())) dy = pending_cast(dy, norm.x.dtype());
  const RowGradients work{dy, gradients.earlier(0), empty_like(norm.x), claim_recomputed(*this)};
  gradients.set_total(
      0, holds_rows(norm.x) ? in_one_pass(norm, branch, work, gradients) : in_steps(norm, work, gradients));
}

void allow_recomputation(const Tensor& result, const std::shared_ptr<RowNormState>& state) {
  if (state->on_tape)
    allow_recomputation(result,
                        make_node(RowNormTask{state, result.dtype()}, result.shape(), result.dtype(), result.device()));
}

Tensor submit_row_norm(const RowNormRule& rule, const Tensor& x, const Tensor& weight, const Tensor& bias,
                       std::optional<DType> rewritten_as) {
  const Tensor scales = Tensor::empty({x.numel() / x.size(-1), sizeof(RowScale)}, DType::kUInt8, x.device());
  const auto state = std::make_shared<RowNormState>(RowNorm{rule, x.detach(), weight, bias, scales},
                                                    is_recording(x) || is_recording(weight), rewritten_as.has_value());
  const DType dtype = rewritten_as.value_or(x.dtype());
  const bool is_wide = dtype == DType::kFloat32;
  const bool waits = (is_wide || rewritten_as || may_be_cast_to_fp8(x)) && may_defer(x);
  const NodeTraits traits{rewritten_as ? Laziness::kOnTape : Laziness::kTwoOps};
  const Tensor out =
      waits ? add_node(make_node(RowNormTask{state, dtype}, x.shape(), dtype, x.device(), traits)) : state->run(dtype);
  if (dtype == x.dtype() && !(waits && is_wide)) allow_recomputation(out, state);
  return record(name_of(rule.op), OverflowCheck::kSpreads, out, {x, weight, bias},
                [state](Gradients& gradients) { state->send_back(gradients); });
}

}  // namespace mezzo
