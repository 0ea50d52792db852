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

// A schedule of Mezzo's kernel, or none for two kernels.
using Way = std::optional<TileSchedule>;

std::string_view name_of_way(Way way) {
  constexpr std::string_view kNames[] = {"Mezzo's warpgroup kernel, cooperative", "Mezzo's warpgroup kernel, in pairs",
                                         "Mezzo's warpgroup kernel"};
  return way ? kNames[static_cast<int>(*way)] : "the product, then a pass";
}

// Raise it when the kernels change, so that cached choices are timed again.
constexpr int kKernelVersion = 5;

struct Choices : std::map<std::tuple<std::string, int, bool>, Way> {};

Tensor run(Way way, const ActivatedGemm& task) {
  if (way) return multiply_and_activate(Cuda{}, task, *way);
  if (task.gate == nullptr) return multiply_then_activate(Cuda{}, task);
  ActivatedGemm rest = task;
  std::exchange(rest.gate, nullptr)->compute_in_turn(task.x);
  return run_fastest(Cuda{}, rest);
}

std::vector<Way> ways_for(const ActivatedGemm& task) {
  std::vector<Way> ways = {TileSchedule::kPingPongInPairs, TileSchedule::kPingPong};
  // A short main loop leaves its three warps too little time for the epilogues.
  constexpr int64_t kLeastInner = 512;
  if (task.product.problem.inner >= kLeastInner) ways.emplace_back(TileSchedule::kCooperative);
  if (!task.cast.is_wanted()) ways.emplace_back();  // only Mezzo's kernel casts
  return ways;
}

Way choose(const ActivatedGemm& task, const std::string& problem) {
  ActivatedGemm trial = task;
  trial.cast = {};  // or it would count in the cast's amax
  const std::vector<Way> ways = ways_for(task);
  std::vector<GemmWay> runs;
  runs.reserve(ways.size());
  for (const Way way : ways) {
    const Tiles tiles = way == TileSchedule::kPingPong          ? Tiles::kSmallAndAlone
                        : way == TileSchedule::kPingPongInPairs ? Tiles::kSmall
                                                                : Tiles::kLarge;
    runs.push_back({[&, way] { run(way, trial); }, tiles});
  }
  const Way way = ways[fastest_of(fmt::format("kernels {}, {}", kKernelVersion, problem), task.product.flops(), runs)];
  note_kernel_choice({problem, std::string(name_of_way(way)),
                      may_time_kernels() ? fmt::format("the fastest of {}", ways.size()) : "by rule"});
  return way;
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
  if (!chosen.contains(key)) chosen.emplace(key, choose(task, problem));
  const Way way = chosen.at(key);
  if (WorkWatcher* watcher = thread_context().watcher; watcher != nullptr && way)
    watcher->note({task.product.flops() * (task.gate != nullptr ? 2 : 1),
                   task.product.fp8 ? Math::kFp8 : math_of(task.x.dtype(), false), true,
                   fmt::format("{}, with {}", name_of_way(way), work)});
  return run(way, task);
}

}  // namespace mezzo
