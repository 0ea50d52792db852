// Casts to FP8 in the kernels that make their matrices, and those kernels' work in a cast.

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/softmax/loss_task.h"

namespace mezzo {
namespace {

// The state of the row norm that is pending on the matrix, if a cast can run it.
RowNormState* norm_behind(const Tensor& matrix, int64_t columns) {
  const TaskOf<RowNormTask> task(matrix);
  const bool fits = task && task->state->norm.x.dtype() == DType::kFloat16 && task->state->norm.x.size(-1) == columns &&
                    (task->state->has_run || can_hold_rows(columns)) && matrix.device().is_cuda();
  return fits ? task->state.get() : nullptr;
}

bool can_cast(const TaskOf<GemmTask>& gemm, bool backward) {
  bool can = false;
  if (!gemm || !gemm->fp8 || gemm->fp8->a.format.is_e4m3() == backward) return false;
  if_cuda(gemm->a.device(), [&](auto cuda) { can = has_activating_fp8_kernel(cuda, *gemm); });
  return can;
}

Fp8Cast cast_of(const std::optional<Fp8Copies>& copies) { return copies ? copies->cast() : Fp8Cast{}; }

// The copies that its epilogue writes.
struct EpilogueCasts {
  std::optional<Fp8Copies> activated;
  std::optional<Fp8Copies> of_x;
  std::optional<Fp8Copies> of_up;
};

// The unit's `up` is optional.
Tensor run_activated(const TaskOf<GemmTask>& gemm, const GatedUnit& unit, const EpilogueCasts& casts) {
  for (const Tensor& operand : {gemm->a, gemm->b, unit.gate, unit.up}) {
    if (operand.defined()) materialize(operand);
  }
  const auto label = gemm.as_its_op();
  const WorkScope scope(unit.gate.device());
  Tensor partial_sums;
  if_cuda(unit.gate.device(), [&](auto cuda) {
    partial_sums = multiply_and_activate(cuda, {*gemm, unit.op, unit.gate, cast_of(casts.activated),
                                                cast_of(casts.of_x), unit.up, cast_of(casts.of_up)});
  });
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note({gemm->flops(), Math::kFp8, true, "Mezzo's warpgroup kernel: FP8 was asked for"});
  return partial_sums;
}

// run(copies) also casts the unit's recomputed result, if the weight's gradient of the next layer expects that.
template <class Run>
void with_expected_result(const GatedUnit& unit, int64_t columns, Run run) {
  for (const Tensor& expected : expected_reads()) {
    const TaskOf<Fp8TransposeTask> waiting(expected);
    if (!waiting || waiting->copies.columns != columns || !is_result_of(unit, waiting->copies.matrix)) continue;
    const Fp8Copies result = waiting->with_room();
    run(result);
    return materialize_as(expected, result.transposed);
  }
  run(std::nullopt);
}

}  // namespace

Fp8PrologueCall::Result activate_in_cast(const Fp8PrologueCall& call) {
  const std::optional<Activation> activation = activation_of(call.matrix);
  // Such a gradient, as a gated unit's, would have to be stored first.
  return activation && !light_node_of(activation->dy) ? activation : std::nullopt;
}

Fp8LastReadCall::Result cast_in_cross_entropy(const Fp8LastReadCall& call) {
  const TaskOf<LogitsGradientTask> task(call.gradient);
  if (!task || task->problem->pitch() != call.columns || !task->can_cast()) return std::nullopt;
  const auto label = task.as_its_op();
  const auto [bytes, inverse_scale] = task->cast_in_place();
  return Fp8Rows{bytes, inverse_scale, e5m2()};
}

Fp8PrologueCall::Result normalize_in_cast(const Fp8PrologueCall& call) {
  const RowNormState* state = norm_behind(call.matrix, call.columns);
  if (state == nullptr) return std::nullopt;
  return NormalizedRows{state->norm.x, state->norm.weight, state->norm.bias, state->norm.scales};
}

bool cast_in_row_norm(const Fp8InputCall& call) {
  RowNormState* state = norm_behind(call.input.matrix, call.input.columns);
  if (state == nullptr || state->has_run) return false;
  const auto label = TaskOf<RowNormTask>(call.input.matrix).as_its_op();
  const WorkScope scope(call.input.matrix.device());
  state->run_into({}, call.input.cast());
  return true;
}

bool cast_in_gemm(const Fp8InputCall& call) {
  const std::optional<Activation> activation = activation_of(call.input.matrix);
  const TaskOf<GemmTask> gemm(activation && !activation->dy.defined() ? activation->x : Tensor());
  if (!activation || !can_cast(gemm, false)) return false;
  const Tensor memory = empty_like(activation->x);
  run_activated(gemm, {activation->op, memory}, {call.input});
  materialize_as(activation->x, memory);
  return true;
}

Tensor cast_in_gemm(const Fp8GradientCall& call) {
  const std::optional<Activation> derivative = activation_of(call.gradient.matrix);
  const TaskOf<GemmTask> gemm(derivative ? derivative->dy : Tensor());
  if (!derivative || !can_cast(gemm, true)) return {};
  const GatedUnit unit{derivative->op, derivative->x};
  Tensor partial_sums;
  with_expected_result(unit, call.gradient.columns, [&](const std::optional<Fp8Copies>& result) {
    partial_sums = run_activated(gemm, unit, {result, call.gradient});
  });
  return partial_sums;
}

Fp8PrologueCall::Result gate_in_cast(const Fp8PrologueCall& call) {
  return call.matrix.device().is_cuda() ? gated_unit_of(call.matrix) : std::nullopt;
}

bool cast_gated_unit_gradients(const Fp8GradientsCall& call) {
  if (!call.gradient.device().is_cuda()) return false;
  std::vector<Tensor> due = expected_reads();
  due.push_back(call.gradient);
  const std::optional<GatedUnitGradients> unit = gated_unit_gradients(call.gradient, due);
  const Fp8GradientPlan* for_gate = unit ? by_product_of<Fp8GradientPlan>(unit->gate) : nullptr;
  const Fp8GradientPlan* for_up = unit ? by_product_of<Fp8GradientPlan>(unit->up) : nullptr;
  if (!unit || for_gate == nullptr || for_up == nullptr || for_gate->columns != for_up->columns) return false;
  Fp8Copies of_gate = for_gate->copies_of(unit->of_gate);
  Fp8Copies of_up = for_up->copies_of(unit->of_up);
  with_expected_result(*unit, for_gate->columns, [&](const std::optional<Fp8Copies>& result) {
    if (const TaskOf<GemmTask> gemm(unit->dy); can_cast(gemm, true) && gemm->problem.columns == for_gate->columns)
      return void(run_activated(gemm, *unit, {result, of_gate, of_up}));
    materialize(unit->dy);
    if_cuda(call.gradient.device(), [&](auto cuda) {
      const WorkScope scope(call.gradient.device());
      cast_gated_unit(cuda, {*unit, unit->dy, cast_of(result), of_gate.cast(), of_up.cast()});
    });
  });
  for (Fp8Copies* copies : {&of_gate, &of_up}) {
    const Tensor gradient = std::exchange(copies->matrix, {});  // or it would hold itself
    attach(gradient, *copies);
  }
  return true;
}

}  // namespace mezzo
