#include "mezzo/ops/matmul/task.h"

#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/ops/matmul/fp8/kernels.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {

bool GemmTask::runs_in_library() const {
  // Smaller GEMMs may take another route than cuBLAS.
  constexpr int64_t kLeastSide = 64;
  return a.device().is_cuda() && is_half(dtype()) && execution().matmul_unit != MatmulUnit::kCudaCores &&
         misaligned_sizes(problem, dtype()).empty() && std::min(problem.rows, problem.columns) >= kLeastSide;
}

bool can_add_to(const GemmTask& task, const Tensor& addend) {
  return task.runs_in_library() && addend.dtype() == task.dtype() && !task.addend.defined();
}

std::optional<GemmTask> sum_of(const GemmTask& first, const GemmTask& second) {
  const auto outline = [](const GemmTask& task) {
    const Gemm& gemm = task.problem;
    return std::tuple(gemm.rows, gemm.columns, gemm.transpose_a, gemm.transpose_b, task.dtype());
  };
  if (!first.runs_in_library() || !second.runs_in_library() || outline(first) != outline(second) ||
      (first.bias.defined() && second.bias.defined()) || second.addend.defined() ||
      first.more.size() + second.more.size() + 2 > kMostGemmTerms)
    return std::nullopt;
  const bool swaps = comes_before(second.terms().front(), first.terms().front());
  GemmTask sum = swaps ? second : first;
  sum.bias = first.bias.defined() ? first.bias : second.bias;
  sum.addend = first.addend;
  std::ranges::copy((swaps ? first : second).terms(), std::back_inserter(sum.more));
  return sum;
}

Tensor add_gemm(const GemmTask& task) {
  // A recomputed input may wait for the backward passes of all its other readers.
  constexpr int kPatience = 16;
  const bool is_dgrad = thread_context().work.backward && !task.problem.transpose_a;
  const auto waits = [a = task.a, b = task.b, in_fp8 = task.fp8.has_value()] {
    return in_fp8 ? gains_by_waiting(a, 0) || gains_by_waiting(b, 0) : node_of(a) || node_of(b);
  };
  return add_node(make_node(task, task.shape, task.dtype(), task.a.device(),
                            {.laziness = is_dgrad ? Laziness::kTwoOps : Laziness::kAnyShape,
                             .gains_by_waiting = waits,
                             .patience = kPatience}));
}

std::vector<GemmTerm> GemmTask::terms() const {
  std::vector<GemmTerm> all = more;
  all.insert(all.begin(), {a, b, problem.inner, fp8});
  return all;
}

double GemmTask::flops() const {
  Gemm all = problem;
  for (const GemmTerm& term : more) all.inner += term.inner;
  return all.flops();
}

// The shortest first, since a longer one has the time to load its addend.
void GemmTask::compute_in_turn(const Tensor& out) const {
  std::vector<GemmTerm> all = terms();
  std::ranges::stable_sort(all, {}, &GemmTerm::inner);
  Tensor so_far = addend;
  for (const GemmTerm& term : all) {
    Gemm own = problem;
    own.inner = term.inner;
    const Tensor own_bias = &term == &all.back() ? bias : Tensor();
    if (term.fp8) {
      for (const Tensor& operand : {term.a, term.b, own_bias, so_far}) {
        if (operand.defined()) materialize(operand);  // nothing pending may run inside a timing
      }
      dispatch(out.device(), [&](auto backend) { multiply_fp8(backend, *term.fp8, out, own_bias, so_far); });
    } else if (so_far.defined()) {
      const WorkScope scope(out.device());
      if_cuda(out.device(), [&](auto cuda) { multiply_and_add(cuda, own, term.a, term.b, own_bias, so_far, out); });
    } else {
      dispatch(out.device(), [&](auto backend) { gemm(backend, own, term.a, term.b, out, own_bias); });
    }
    so_far = out;
  }
}

Tensor GemmTask::compute() const {
  Tensor out = Tensor::empty(shape, dtype(), a.device());
  if (is_aside) {
    for (const Tensor& operand : {a, b}) materialize(operand);
    run_on_side_branch(out.device(), [&] { compute_in_turn(out); });
    return out;
  }
  bool is_done = false;
  if_cuda(out.device(), [&](auto cuda) {
    if (more.empty() || !has_activating_kernel(cuda, *this, !problem.transpose_b)) return;
    const WorkScope scope(out.device());
    run_fastest(cuda, {*this, Op::kRelu, out});
    is_done = true;
  });
  if (!is_done) compute_in_turn(out);
  return out;
}

}  // namespace mezzo
