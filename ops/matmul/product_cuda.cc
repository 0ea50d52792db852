#include <fmt/format.h>

#include <map>

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/runtime/context_cuda.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/matmul/product.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/matmul/timing_cuda.h"

namespace mezzo {
namespace {

enum Way : uint8_t { kInPairs, kAlone, kTwoKernels };
constexpr std::string_view kNames[] = {"Mezzo's warpgroup kernel, in pairs", "Mezzo's warpgroup kernel",
                                       "the product, then a pass"};

struct Choices : std::map<std::tuple<std::string, int, bool>, size_t> {};

Tensor run(size_t way, const ActivatedProduct& task) {
  return way == kTwoKernels ? multiply_then_activate(Cuda{}, task)
                            : multiply_and_activate(Cuda{}, task, way == kInPairs);
}

}  // namespace

Tensor multiply_then_activate(Cuda, const ActivatedProduct& task) {
  const PendingProduct& product = task.product;
  const Tensor& x = task.x;
  const auto node = [&](const Pointwise& op, const Tensor& dy = {}) {
    return pointwise(op, {x, {}, dy}, x.shape(), x.dtype());
  };
  Request request;
  if (task.gated.defined()) {
    const Tensor gated = node({{task.activation, MapResult::kGradientOfA}}, product.compute());
    request = {.stored = {gated}, .targets = {task.gated}, .terms = {gated}, .width = product.problem.columns};
  } else {
    gemm(Cuda{}, product.problem, product.a, product.b, x, product.bias);
    if (!task.activated.defined()) check_finite(Cuda{}, x);
  }
  if (task.activated.defined()) {
    const auto watch = task.gated.defined() ? std::nullopt : std::optional(MapWatch{.checks_a = true});
    request.stored.push_back(node({{task.activation}, watch}));
    request.targets.push_back(task.activated);
  }
  return evaluate(request);
}

Tensor run_fastest(Cuda, const ActivatedProduct& task) {
  const Gemm& gemm = task.product.problem;
  for (const Tensor& operand : {task.product.a, task.product.b, task.product.bias, task.x}) {
    if (operand.defined()) materialize(operand);  // a recipe must not run inside a timing
  }
  const std::string_view work =
      task.gated.defined() || task.activated.defined() ? name_of(task.activation) : "its check";
  const std::string problem =
      fmt::format("matmul {} {}x{}x{} {} {}{}", name_of(task.x.dtype()), gemm.rows, gemm.inner, gemm.columns,
                  task.gated.defined() ? "back through" : "and", work,
                  task.gated.defined() && task.activated.defined() ? ", which it writes again" : "");
  auto& chosen = thread_context().kept<Choices>();
  const std::tuple key(problem, cuda_context().index, execution().deterministic);
  if (!chosen.contains(key)) {
    const size_t way = fastest_of(
        problem, {[&] { run(kInPairs, task); }, [&] { run(kAlone, task); }, [&] { run(kTwoKernels, task); }});
    note_kernel_choice(
        {problem, std::string(kNames[chosen[key] = way]), execution().deterministic ? "by rule" : "the fastest of 3"});
  }
  const size_t way = chosen.at(key);
  if (WorkWatcher* watcher = thread_context().watcher; watcher != nullptr && way != kTwoKernels)
    watcher->note({gemm.flops(), math_of(task.x.dtype(), false), true, fmt::format("{}, with {}", kNames[way], work)});
  return run(way, task);
}

}  // namespace mezzo
