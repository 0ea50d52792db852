// Casts to FP8 in the kernels that make their matrices, and those kernels' work in a cast.

#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"

namespace mezzo {
namespace {

// The state of the row norm that is pending on the matrix, if a cast can run it.
RowNormState* norm_behind(const Tensor& matrix, int64_t columns) {
  const TaskOf<RowNormTask> task(matrix);
  const bool fits = task && task->state->norm.x.dtype() == DType::kFloat16 && task->state->norm.x.size(-1) == columns &&
                    (task->state->has_run || can_hold_rows(columns)) && matrix.device().is_cuda();
  return fits ? task->state.get() : nullptr;
}

bool can_activate(const TaskOf<Fp8GemmTask>& gemm, bool backward) {
  bool can = false;
  if (!gemm || gemm->a.format.is_e4m3() == backward || !gemm->b.format.is_e4m3()) return false;
  if_cuda(gemm->a.bytes.device(),
          [&](auto cuda) { can = has_activating_fp8_kernel(cuda, problem_of(gemm->a, gemm->b)); });
  return can;
}

Tensor run_activated(const TaskOf<Fp8GemmTask>& gemm, Op activation, const Tensor& x, const Fp8Copies* activated,
                     const Fp8Copies* of_x) {
  for (const Tensor& operand : {gemm->a.bytes, gemm->b.bytes, x}) materialize(operand);
  const auto label = gemm.as_its_op();
  const WorkScope scope(x.device());
  const auto cast_of = [](const Fp8Copies* copies) { return copies != nullptr ? copies->cast() : Fp8Cast{}; };
  Tensor partial_sums;
  if_cuda(x.device(), [&](auto cuda) {
    partial_sums =
        multiply_and_activate(cuda, {gemm->a, gemm->b, gemm->bias, activation, x, cast_of(activated), cast_of(of_x)});
  });
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note(
        {problem_of(gemm->a, gemm->b).flops(), Math::kFp8, true, "Mezzo's warpgroup kernel: FP8 was asked for"});
  return partial_sums;
}

// It also materializes x.
bool run_forward(const Tensor& x, Op activation, const Fp8Copies* activated) {
  const TaskOf<Fp8GemmTask> gemm(x);
  if (!can_activate(gemm, false)) return false;
  const Tensor memory = empty_like(x);
  run_activated(gemm, activation, memory, activated, nullptr);
  materialize_as(x, memory);
  return true;
}

}  // namespace

Fp8PrologueCall::Result activate_in_cast(const Fp8PrologueCall& call) { return activation_of(call.matrix); }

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
  return activation && !activation->dy.defined() && run_forward(activation->x, activation->op, &call.input);
}

// The same kernel casts the recomputed activation, for the weight's gradient of its own layer.
Tensor cast_in_gemm(const Fp8GradientCall& call) {
  const std::optional<Activation> derivative = activation_of(call.gradient.matrix);
  const TaskOf<Fp8GemmTask> gemm(derivative ? derivative->dy : Tensor());
  if (!derivative || !can_activate(gemm, true)) return {};
  const TaskOf<Fp8TransposeTask> waiting(gemm->transposed_input);
  const std::optional<Activation> activation = waiting ? activation_of(waiting->copies.matrix) : std::nullopt;
  if (!activation || activation->op != derivative->op || activation->x.impl().storage != derivative->x.impl().storage)
    return run_activated(gemm, derivative->op, derivative->x, nullptr, &call.gradient);
  const Fp8Copies activated = waiting->with_room();
  Tensor partial_sums = run_activated(gemm, derivative->op, derivative->x, &activated, &call.gradient);
  materialize_as(gemm->transposed_input, activated.transposed);
  return partial_sums;
}

bool check_in_fp8_gemm(const OverflowCheckCall& call) { return run_forward(call.x, Op::kRelu, nullptr); }

}  // namespace mezzo
