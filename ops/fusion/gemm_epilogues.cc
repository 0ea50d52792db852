// Activations in the epilogue of a matmul, both ways.

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/ops/fusion/light_patterns.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

bool can_activate(const TaskOf<GemmTask>& gemm, bool backward) {
  bool can = false;
  if (!gemm || gemm->addend.defined() || execution().matmul_unit == MatmulUnit::kCudaCores) return false;
  if_cuda(gemm->a.device(), [&](auto cuda) { can = has_activating_kernel(cuda, *gemm, backward); });
  return can;
}

// Each pending tensor gets the memory that the task writes in that place. Returns the task's partial sums.
Tensor run_for(const TaskOf<GemmTask>& gemm, ActivatedGemm& task,
               const std::vector<std::pair<Tensor, Tensor*>>& outputs, const Fp8Copies* cast = nullptr) {
  for (const auto& [pending, memory] : outputs) {
    if (pending.defined()) *memory = empty_like(pending);
  }
  Tensor partial_sums;
  {
    const auto label = gemm.as_its_op();
    const WorkScope scope(task.x.device());
    if (cast != nullptr) task.cast = cast->cast();
    if_cuda(task.x.device(), [&](auto cuda) { partial_sums = run_fastest(cuda, task); });
  }
  for (const auto& [pending, memory] : outputs) {
    if (!pending.defined()) continue;
    if (!task.of_x.defined()) note_checked(pending);
    materialize_as(pending, *memory);
  }
  return partial_sums;
}

// Several casts of one norm share its memory.
bool have_one_input(const GemmTask& first, const GemmTask& second) {
  const auto is_in_fp8 = [](const GemmTerm& term) { return term.fp8.has_value(); };
  return first.more.size() + second.more.size() < kMostGemmTerms && std::ranges::none_of(first.more, is_in_fp8) &&
         std::ranges::none_of(second.more, is_in_fp8) && first.problem.columns == second.problem.columns &&
         first.problem.inner == second.problem.inner && own_address(first.a) == own_address(second.a);
}

// The recomputed activation that the weight's gradient of the same layer is about to read, if there is one.
Tensor expected_activation(const Activation& gradient) {
  for (const Tensor& expected : expected_reads()) {
    if (is_result_of({gradient.op, gradient.x}, expected)) return expected;
  }
  return {};
}

}  // namespace

bool check_in_gemm(const OverflowCheckCall& call) {
  const TaskOf<GemmTask> gemm(call.x);
  if (!can_activate(gemm, false)) return false;
  ActivatedGemm task{*gemm, Op::kRelu};
  run_for(gemm, task, {{call.x, &task.x}});
  return true;
}

bool activate_in_gemm(const Request& request) {
  const std::optional<Activation> activation = activation_of(request.stored[0]);
  const TaskOf<GemmTask> gemm(activation && !activation->dy.defined() ? activation->x : Tensor());
  if (!activation || !can_activate(gemm, false)) return false;
  ActivatedGemm task{*gemm, activation->op};
  run_for(gemm, task, {{activation->x, &task.x}, {request.stored[0], &task.activated}});
  return true;
}

bool gated_unit_in_gemm(const Request& request) {
  const std::optional<GatedUnit> unit = gated_unit_of(request.stored[0]);
  const TaskOf<GemmTask> gemm(unit && !is_same(unit->gate, unit->up) ? unit->up : Tensor());
  if (!unit || !can_activate(gemm, false)) return false;
  ActivatedGemm task{*gemm, unit->op, unit->gate};
  const TaskOf<GemmTask> gate(unit->gate);
  if (can_activate(gate, false) && have_one_input(*gate, *gemm)) task.gate = &*gate;
  run_for(gemm, task,
          {{task.gate != nullptr ? unit->gate : Tensor(), &task.x},
           {unit->up, &task.up},
           {request.stored[0], &task.activated}});
  return true;
}

bool cast_gated_unit_in_gemm(const Fp8InputCall& call) {
  const Tensor& result = call.input.matrix;
  const std::optional<GatedUnit> unit = gated_unit_of(result);
  if (!unit || is_same(unit->gate, unit->up) || call.input.columns != result.size(-1)) return false;
  const TaskOf<GemmTask> gate(unit->gate);
  const TaskOf<GemmTask> up(unit->up);
  if (!can_activate(gate, false) || !can_activate(up, false) || !have_one_input(*gate, *up) ||
      up->problem.columns != call.input.columns)
    return false;
  ActivatedGemm task{.product = *up, .activation = unit->op, .gate = &*gate};
  run_for(up, task,
          {{unit->gate, &task.x}, {unit->up, &task.up}, {call.is_also_read ? result : Tensor(), &task.activated}},
          &call.input);
  return true;
}

Tensor activation_gradient_in_gemm(const ActivationGradientCall& call) {
  const TaskOf<GemmTask> gemm(call.dy);
  // One in FP8 is left to the cast of its result.
  if (!gemm || (gemm->fp8 && gemm->more.empty()) || !call.x.defined() ||
      !is_epilogue_activation(call.op, call.x, call.dy.dtype()) || light_node_of(call.x) || !can_activate(gemm, true))
    return {};
  ActivatedGemm task{*gemm, call.op, call.x, {}, empty_like(call.x)};
  const Tensor partial_sums = run_for(gemm, task, {{expected_activation(call), &task.activated}});
  return with_sums(task.of_x, {partial_sums});
}

bool gated_unit_gradients_in_gemm(const Request& request) {
  std::vector<Tensor> due = request.siblings;
  due.push_back(request.stored[0]);
  const std::optional<GatedUnitGradients> unit = gated_unit_gradients(request.stored[0], due);
  const TaskOf<GemmTask> gemm(unit ? unit->dy : Tensor());
  if (!unit || !can_activate(gemm, true)) return false;
  ActivatedGemm task{.product = *gemm, .activation = unit->op, .x = unit->gate, .up = unit->up};
  run_for(gemm, task, {{unit->of_gate, &task.of_x}, {unit->of_up, &task.of_up}, {unit->result, &task.activated}});
  return true;
}

}  // namespace mezzo
