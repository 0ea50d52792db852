#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/matmul/task.h"
#include "mezzo/ops/matmul/timing_cuda.h"

namespace mezzo {
namespace {

enum Way : uint8_t { kInPairs, kAlone, kTwoKernels };
constexpr std::string_view kNames[] = {"Mezzo's warpgroup kernel, in pairs", "Mezzo's warpgroup kernel",
                                       "the product, then a pass"};

// Raise it when the kernels change, so that cached choices are timed again.
constexpr int kKernelVersion = 4;

struct Choices : std::map<std::tuple<std::string, int, bool>, size_t> {};

Tensor run(size_t way, const ActivatedGemm& task) {
  if (way != kTwoKernels) return multiply_and_activate(Cuda{}, task, way == kInPairs);
  if (task.gate == nullptr) return multiply_then_activate(Cuda{}, task);
  ActivatedGemm rest = task;
  std::exchange(rest.gate, nullptr)->compute_in_turn(task.x);
  return run_fastest(Cuda{}, rest);
}

}  // namespace

Tensor multiply_then_activate(Cuda, const ActivatedGemm& task) {
  const GemmTask& product = task.product;
  const Tensor& x = task.x;
  const bool backward = task.of_x.defined();
  const auto node = [&](const MapRule& rule, std::vector<Tensor> operands) {
    const auto watch = backward ? std::nullopt : std::optional(MapWatch{true, true});
    return pointwise({rule, watch}, std::move(operands), x.shape(), x.dtype());
  };
  Request request;
  const auto store = [&](const Tensor& value, const Tensor& target) {
    request.stored.push_back(value);
    request.targets.push_back(target);
  };
  const Tensor result = backward ? empty_like(x) : task.up.defined() ? task.up : x;
  product.compute_in_turn(result);
  if (!backward && !task.activated.defined()) {
    if (product.problem.transpose_b) check_finite(Cuda{}, x);
    return {};
  }
  const Tensor activated = node({task.activation}, {x});
  if (task.activated.defined())
    store(task.up.defined() ? node({Op::kMultiply}, {activated, task.up}) : activated, task.activated);
  if (backward) {
    const Tensor& dy = result;
    const Tensor of_activated = task.up.defined() ? node({Op::kMultiply}, {dy, task.up}) : dy;
    store(node({task.activation, MapResult::kGradientOfA}, {x, {}, of_activated}), task.of_x);
    if (task.up.defined()) store(node({Op::kMultiply}, {dy, activated}), task.of_up);
    if (!task.up.defined())
      std::tie(request.terms, request.width) = std::pair(std::vector{request.stored.back()}, product.problem.columns);
  }
  return evaluate(request);
}

Tensor run_fastest(Cuda, const ActivatedGemm& task) {
  const Gemm& gemm = task.product.problem;
  std::vector<Tensor> operands = {task.x, task.up, task.product.addend};
  std::vector<std::string> inner;
  for (const GemmTask* sum : {&task.product, task.gate}) {
    if (sum == nullptr) continue;
    operands.push_back(sum->bias);
    for (const GemmTerm& term : sum->terms()) {
      operands.insert(operands.end(), {term.a, term.b});
      if (sum != task.gate) inner.push_back(fmt::format("{}{}", term.inner, term.fp8 ? " in fp8" : ""));
    }
  }
  for (const Tensor& operand : operands) {
    if (operand.defined()) materialize(operand);  // nothing pending may run inside a timing
  }
  const std::string work =
      fmt::format("{}{}",
                  task.gate != nullptr ? "its gate's "
                  : task.up.defined()  ? "gated "
                                       : "",
                  task.of_x.defined() || task.activated.defined() || task.cast.is_wanted() ? name_of(task.activation)
                  : task.product.addend.defined()                                          ? "an addend"
                  : gemm.transpose_b                                                       ? "its check"
                                                                                           : "their sum");
  const std::string problem =
      fmt::format("matmul {} {}x{}x{} {} {}{}", name_of(task.x.dtype()), gemm.rows, fmt::join(inner, "+"), gemm.columns,
                  task.of_x.defined() ? "back through" : "and", work,
                  task.of_x.defined() && task.activated.defined() ? ", which it writes again"
                  : task.cast.is_wanted()                         ? ", which it casts"
                                                                  : "");
  auto& chosen = thread_context().kept<Choices>();
  const std::tuple key(problem, cuda_context().index, execution().deterministic);
  if (!chosen.contains(key)) {
    std::vector<std::function<void()>> ways = {[&] { run(kInPairs, task); }, [&] { run(kAlone, task); },
                                               [&] { run(kTwoKernels, task); }};
    // Only Mezzo's kernel casts, and trials would count in the cast's amax.
    if (task.cast.is_wanted()) ways.resize(1);
    // cuBLAS's larger tiles draw less power, which holds down the clock of a long step but not of a trial.
    const double bonus = task.product.flops() >= 5e10 ? 0.025 : 0;
    const size_t way = chosen[key] = fastest_of(fmt::format("kernels {}, {}", kKernelVersion, problem), ways, bonus);
    note_kernel_choice(
        {problem, std::string(kNames[way]), may_time_kernels() && ways.size() > 1 ? "the fastest of 3" : "by rule"});
  }
  const size_t way = chosen.at(key);
  if (WorkWatcher* watcher = thread_context().watcher; watcher != nullptr && way != kTwoKernels)
    watcher->note({task.product.flops() * (task.gate != nullptr ? 2 : 1),
                   task.product.fp8 ? Math::kFp8 : math_of(task.x.dtype(), false), true,
                   fmt::format("{}, with {}", kNames[way], work)});
  return run(way, task);
}

}  // namespace mezzo
