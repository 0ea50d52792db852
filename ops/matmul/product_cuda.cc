#include <fmt/format.h>

#include <map>

#include "mezzo/framework/runtime/context_cuda.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/elementwise/epilogue_kernels.h"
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
  if (task.gated.defined()) {
    return run_gate(Cuda{}, {.width = product.problem.columns,
                             .dy = product.compute(),
                             .x = task.x,
                             .activation = task.activation,
                             .out = task.gated,
                             .activated = task.activated});
  }
  gemm(Cuda{}, product.problem, product.a, product.b, task.x, product.bias);
  task.activated.defined() ? run_epilogue(Cuda{}, {task.x, {.activation = task.activation}, task.activated})
                           : check_finite(Cuda{}, task.x);
  return {};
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
