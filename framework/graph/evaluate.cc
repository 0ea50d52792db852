#include "mezzo/framework/graph/evaluate.h"

#include <algorithm>
#include <limits>

#include "mezzo/framework/graph/op_by_op.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/waiting_sums.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// A node, and the storage that it is pending on for as long as anybody holds that.
struct PendingNode {
  std::shared_ptr<const GraphNode> node;
  std::weak_ptr<Storage> storage;
};

struct UncheckedNodes final : PendingWork {
  void finish() override {
    is_noted = false;
    finish_checks();
  }

  // Newest first, because its kernel covers the nodes behind it.
  template <class Predicate>
  void check_if(Predicate is_due) {
    while (true) {
      std::erase_if(nodes, [](const PendingNode& entry) { return !entry.node->awaits_check; });
      const auto due = std::find_if(nodes.rbegin(), nodes.rend(), is_due);
      if (due == nodes.rend()) return;
      const auto [node, storage] = *due;
      nodes.erase(std::next(due).base());
      if (const std::shared_ptr<Storage> held = storage.lock()) held->finish();
      const auto label = node->as_its_op();
      if (node->awaits_check) evaluate({.checked = {node->result()}});
    }
  }

  std::vector<PendingNode> nodes;
  bool is_noted = false;
};

struct ThreadGraph {
  std::shared_ptr<UncheckedNodes> unchecked = std::make_shared<UncheckedNodes>();
  std::vector<std::weak_ptr<Storage>> expected;
  std::function<void(const Program&)> watcher;
};

ThreadGraph& thread_graph() { return thread_context().kept<ThreadGraph>(); }

// A precompiled kernel does one small op as well, and spares a small model the compiler.
bool is_worth_generating(const Request& request, const Tensor& any) {
  constexpr int64_t kLarge = 1 << 20;
  if (!execution().fuse) return false;
  if (request.stored.size() != 1 || !request.terms.empty() || !request.targets.empty()) return true;
  const auto node = light_node_of(any);
  if (is_too_large(*node) || is_large_transposition(*node)) return false;
  return std::ranges::any_of(node->operands, [](const Tensor& x) { return light_node_of(x) != nullptr; }) ||
         (any.device().is_cuda() &&
          (any.numel() >= kLarge || (node->as<Concatenation>() && node->operands.size() > 2)));
}

// False if this machine cannot.
bool run_as_one_kernel(const Request& request, Tensor& sums) {
  const Program program = lower(request);
  if (program.largest_tensor() > std::numeric_limits<int32_t>::max()) return false;
  if (thread_graph().watcher) thread_graph().watcher(program);
  uint64_t newest = 0;
  for (const auto& node : program.checked) newest = std::max(newest, node->stamp);
  const Scoped dated(thread_context().stamp, newest);
  const std::optional<Tensor> result =
      dispatch(program.device, [&](auto backend) { return run_program(backend, program); });
  if (!result) return false;
  sums = *result;
  for (const auto& node : program.checked) node->awaits_check = false;
  for (const Program::Store& store : program.stores) {
    if (node_of(store.pending)) materialize_as(store.pending, store.memory);
  }
  return true;
}

}  // namespace

Tensor evaluate(Request request) {
  if (request.targets.empty()) std::erase_if(request.stored, [](const Tensor& x) { return !light_node_of(x); });
  const std::vector<Tensor> roots = request.roots();
  if (roots.empty()) return {};
  const Scoped<uint64_t> checked_when_added(thread_context().work.recorded_at, 0);
  request.siblings = expected_reads();
  std::erase_if(request.siblings,
                [&](const Tensor& x) { return !light_node_of(x) || node_of(x) == node_of(roots[0]); });
  const bool is_one_store = request.stored.size() == 1 && roots.size() == 1 && request.targets.empty();
  if (is_one_store && (fused(request) || store_with_waiting_sums(roots[0]) || !light_node_of(roots[0]))) return {};
  Tensor sums;
  if (!is_worth_generating(request, roots[0]) || !run_as_one_kernel(request, sums)) sums = run_op_by_op(request);
  std::erase_if(thread_graph().unchecked->nodes, [](const PendingNode& entry) { return !entry.node->awaits_check; });
  return sums;
}

void expect_read(const Tensor& x) {
  const auto node = node_of(x);
  if (!node || (node->is_light() && node->as<Pointwise>() == nullptr)) return;
  std::vector<std::weak_ptr<Storage>>& expected = thread_graph().expected;
  std::erase_if(expected, [](const std::weak_ptr<Storage>& entry) { return entry.expired(); });
  expected.push_back(x.impl().storage);
}

std::vector<Tensor> expected_reads() {
  std::vector<Tensor> tensors;
  std::erase_if(thread_graph().expected, [&](const std::weak_ptr<Storage>& entry) {
    std::shared_ptr<Storage> storage = entry.lock();
    const GraphNode* node = storage ? storage->pending.get() : nullptr;
    if (node == nullptr) return true;
    tensors.push_back(tensor_on(std::move(storage), 0, node->shape, node->dtype));
    return false;
  });
  return tensors;
}

void check_even_if_discarded(const Tensor& x) {
  const std::shared_ptr<UncheckedNodes>& unchecked = thread_graph().unchecked;
  unchecked->nodes.push_back({light_node_of(x), x.impl().storage});
  if (!std::exchange(unchecked->is_noted, true)) note_pending_work(unchecked);
}

void check_discarded() {
  if (thread_context().in_kernel) return;
  thread_graph().unchecked->check_if([](const PendingNode& entry) { return entry.storage.expired(); });
}

void finish_checks() {
  thread_graph().unchecked->check_if([](const PendingNode&) { return true; });
}

std::function<void(const Program&)>& program_watcher() { return thread_graph().watcher; }

}  // namespace mezzo
