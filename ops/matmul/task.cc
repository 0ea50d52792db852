#include "mezzo/ops/matmul/task.h"

#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

bool runs_in_library(const GemmTask& task) {
  // Smaller GEMMs may take another route than cuBLAS.
  constexpr int64_t kLeastSide = 64;
  const DType dtype = task.a.dtype();
  return task.a.device().is_cuda() && is_half(dtype) && execution().matmul_unit != MatmulUnit::kCudaCores &&
         misaligned_sizes(task.problem, dtype).empty() &&
         std::min(task.problem.rows, task.problem.columns) >= kLeastSide;
}

}  // namespace

bool can_add_to(const GemmTask& task, const Tensor& addend) {
  return runs_in_library(task) && addend.dtype() == task.a.dtype() && !task.addend.defined();
}

std::optional<GemmTask> sum_of(const GemmTask& first, const GemmTask& second) {
  const auto outline = [](const GemmTask& task) {
    const Gemm& gemm = task.problem;
    return std::tuple(gemm.rows, gemm.columns, gemm.transpose_a, gemm.transpose_b, task.a.dtype());
  };
  if (!runs_in_library(first) || !runs_in_library(second) || outline(first) != outline(second) ||
      (first.bias.defined() && second.bias.defined()) || second.addend.defined() ||
      first.more.size() + second.more.size() + 2 > kMostGemmTerms)
    return std::nullopt;
  GemmTask sum = first;
  if (second.bias.defined()) sum.bias = second.bias;
  std::ranges::copy(second.terms(), std::back_inserter(sum.more));
  return sum;
}

Tensor add_gemm(const GemmTask& task) {
  // A recomputed input may wait for the backward passes of all its other readers.
  constexpr int kPatience = 16;
  const bool is_dgrad = thread_context().work.backward && !task.problem.transpose_a;
  return add_node(make_node(task, task.shape, task.a.dtype(), task.a.device(),
                            {.laziness = is_dgrad ? Laziness::kTwoOps : Laziness::kAnyShape,
                             .gains_by_waiting = [a = task.a, b = task.b] { return node_of(a) || node_of(b); },
                             .patience = kPatience}));
}

std::vector<GemmTerm> GemmTask::terms() const {
  std::vector<GemmTerm> all = more;
  all.insert(all.begin(), {a, b, problem.inner});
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
    if (so_far.defined()) {
      const WorkScope scope(out.device());
      if_cuda(out.device(), [&](auto cuda) { multiply_and_add(cuda, own, term.a, term.b, own_bias, so_far, out); });
    } else {
      dispatch(out.device(), [&](auto backend) { gemm(backend, own, term.a, term.b, out, own_bias); });
    }
    so_far = out;
  }
}

Tensor GemmTask::compute() const {
  Tensor out = Tensor::empty(shape, a.dtype(), a.device());
  bool is_done = false;
  if_cuda(out.device(), [&](auto cuda) {
    if (more.empty() || addend.defined() || !has_activating_kernel(cuda, problem, a.dtype(), !problem.transpose_b))
      return;
    const WorkScope scope(out.device());
    run_fastest(cuda, {*this, Op::kRelu, out});
    is_done = true;
  });
  if (!is_done) compute_in_turn(out);
  return out;
}

}  // namespace mezzo
