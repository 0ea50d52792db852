#include "mezzo/framework/autograd/origin.h"

#include <map>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

std::multimap<Op, Rewrite>& rewrites() {
  static std::multimap<Op, Rewrite> all;
  return all;
}

}  // namespace

std::shared_ptr<const Origin> origin_of(const Tensor& x) {
  const std::shared_ptr<Node>& entry = x.impl().node;
  return entry && entry->is_leaf() ? nullptr : x.impl().origin.lock();
}

PendingCall::PendingCall(std::function<Tensor()> work, const Tensor& unchecked_input) : call(std::move(work)) {
  if (const Tensor& x = unchecked_input; x.defined())
    guard = pointwise({{Op::kScale, MapResult::kValue, 1}, MapWatch{.checks_a = true}}, {x}, x.shape(), x.dtype());
}

Tensor PendingCall::compute() const {
  Tensor result = call();
  if (node_of(guard) && node_of(guard)->awaits_check) evaluate({.checked = {guard}});
  return result;
}

void add_rewrite(Op op, Rewrite rewrite) { rewrites().emplace(op, rewrite); }

std::vector<Tensor> rewritten(Op op, const std::vector<Tensor>& inputs) {
  if (!execution().fuse || thread_context().observer != nullptr) return {};
  for (auto [row, end] = rewrites().equal_range(op); row != end; ++row) {
    if (std::vector<Tensor> result = row->second(inputs); !result.empty()) return result;
  }
  return {};
}

}  // namespace mezzo
