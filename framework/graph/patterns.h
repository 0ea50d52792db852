#pragma once

#include <optional>
#include <string_view>
#include <vector>
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/runtime/work.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Before an op runs a kernel of its own, it offers that work to the patterns, as a struct with a `Result`: a *call*.
// A pattern looks at the nodes that are pending on the call's tensors, and may do the work with another kernel. It
// declines with an empty result. ops/fusion/patterns.cc has the table.

template <class Call>
struct PatternRow {
  std::string_view name;
  typename Call::Result (*apply)(const Call&);
};

// Rows are added at start-up only.
template <class Call>
std::vector<PatternRow<Call>>& patterns_for() {
  static auto& rows = *new std::vector<PatternRow<Call>>;
  return rows;
}

inline bool is_match(bool result) { return result; }
inline bool is_match(const Tensor& result) { return result.defined(); }
template <class T>
bool is_match(const std::optional<T>& result) {
  return result.has_value();
}

// The result of the first pattern that takes the call.
template <class Call>
typename Call::Result fused(const Call& call) {
  Context& context = thread_context();
  if (!context.execution.fuse) return {};
  for (const PatternRow<Call>& row : patterns_for<Call>()) {
    const Scoped named(context.work.pattern, row.name);
    typename Call::Result result = row.apply(call);
    if (!is_match(result)) continue;
    if (context.watcher != nullptr) context.watcher->match(row.name);
    return result;
  }
  return {};
}

}  // namespace mezzo
