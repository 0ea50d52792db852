// From pending nodes to a Program: which results are stored and which recomputed, and where each operand is read.

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "mezzo/framework/graph/program.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

using Index = Program::Index;
using Value = Program::Value;

const Storage* storage_of(const Tensor& x) { return x.impl().storage.get(); }

// Calls visit(tensor, share) once for x and for each tensor behind it, with the share of its elements that are read.
template <class Visit>
void walk_pending(const Tensor& x, std::set<const Storage*>& seen, const Visit& visit, double share = 1) {
  if (!x.defined() || !seen.insert(storage_of(x)).second) return;
  visit(x, share);
  const auto node = light_node_of(x);
  if (!node) return;
  for (const Tensor& operand : node->operands) {
    const double part = operand.defined() ? static_cast<double>(x.numel()) / static_cast<double>(operand.numel()) : 1;
    walk_pending(operand, seen, visit, share * std::min(part, 1.0));
  }
}

// Whether computing it again would load clearly more than its own bytes.
bool is_costly(const Tensor& x) {
  std::set<const Storage*> seen;
  double bytes = 0;
  walk_pending(x, seen, [&](const Tensor& each, double share) {
    if (!light_node_of(each)) bytes += share * static_cast<double>(each.bytes());
  });
  return bytes > 1.25 * static_cast<double>(x.bytes());
}

// Without axes of one element, and with those merged that lie one within another.
std::vector<Index::Axis> merged_axes(const Shape& shape, const Shape& strides) {
  std::vector<Index::Axis> axes;
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    if (!axes.empty() && strides[axis] == axes.back().size * axes.back().stride) {
      axes.back().size *= shape[axis];
    } else {
      axes.push_back({shape[axis], strides[axis]});
    }
  }
  if (axes.empty()) axes.push_back({1, 0});
  return axes;
}

// Whether a program that computes it would take its elements one or two at a time.
bool breaks_packs(const Tensor& x) {
  constexpr int64_t kLeastPack = 4;
  bool breaks = false;
  std::set<const Storage*> seen;
  walk_pending(x, seen, [&](const Tensor& each, double) {
    const auto node = light_node_of(each);
    if (const auto* op = node ? node->as<Strided>() : nullptr)
      breaks = breaks || merged_axes(node->shape, op->layout.strides)[0].stride > 1;
    if (const auto* op = node ? node->as<Concatenation>() : nullptr)
      breaks = breaks || node->operands[0].size(op->axis) * strides_of(node->shape)[op->axis] < kLeastPack;
  });
  return breaks;
}

// A smaller program's time is that of its launch.
bool is_large(int64_t count) { return count >= execution().recompute_from / 16; }

// The same broadcast of a contiguous copy, which has each element once.
View in_order(const View& view) {
  Shape own = view.shape;
  for (size_t axis = 0; axis < own.size(); ++axis) own[axis] = view.layout.strides[axis] != 0 ? own[axis] : 1;
  Layout layout{strides_of(own)};
  for (size_t axis = 0; axis < own.size(); ++axis) layout.strides[axis] *= own[axis] > 1 ? 1 : 0;
  return {gather_strided(own, view.base, view.layout), view.shape, layout};
}

class Lowering {
 public:
  explicit Lowering(const Request& request) {
    std::vector<Tensor> stored = request.stored;
    for (const Tensor& root : request.roots()) take_in(root);
    program_.device = request.roots()[0].device();
    program_.count = request.roots()[0].numel();
    program_.groups = request.groups;
    program_.width = request.width;
    keep_together(request.terms.empty() ? program_.count : request.width > 1 ? request.width : program_.rows());
    for (const Tensor& sibling : request.siblings) {
      if (saves_loads(sibling)) take_in(stored.emplace_back(sibling));
    }

    for (size_t i = 0; i < stored.size(); ++i)
      store(stored[i], value_of(stored[i], {}), i < request.targets.size() ? request.targets[i] : Tensor());
    for (const Tensor& x : request.checked) value_of(x, {});
    for (const Tensor& x : request.terms) program_.terms.push_back(value_of(x, {}));
  }

  Program take() { return std::move(program_); }

 private:
  // Where a tensor is read.
  struct Place {
    int index = 0;
    // All its elements are, so this program can take over its overflow check.
    bool is_whole = true;
    // So few are that computing them again costs little.
    bool is_sparse = false;
  };

  void take_in(const Tensor& root) {
    walk_pending(root, members_, [&](const Tensor& x, double) {
      const auto node = light_node_of(x);
      if (!node && x.numel() == root.numel()) streams_.insert(storage_of(x));
      if (!node) return;
      for (const Tensor& operand : node->operands) {
        if (operand.defined()) ++readers_within_[storage_of(operand)];
      }
    });
  }

  // It shares a large load with the program, and brings in no view and no tuned kernel.
  bool saves_loads(const Tensor& sibling) const {
    if (sibling.numel() != program_.count || !light_node_of(sibling) || members_.contains(storage_of(sibling)))
      return false;
    bool shares = false;
    bool is_plain = true;
    std::set<const Storage*> seen;
    walk_pending(sibling, seen, [&](const Tensor& x, double) {
      shares = shares || streams_.contains(storage_of(x));
      const auto node = light_node_of(x);
      is_plain = is_plain && (members_.contains(storage_of(x)) || !node_of(x) || (node && node->as<Pointwise>()));
    });
    return shares && is_plain && members_.size() + seen.size() <= kMostNodes;
  }

  bool is_worth_storing(const Tensor& x) {
    const Storage& storage = *storage_of(x);
    return (storage.is_reused || storage.readers > readers_within_[&storage]) && is_costly(x);
  }

  void store(const Tensor& x, int value, const Tensor& target = {}) {
    const auto is_same = [&](const Program::Store& other) { return storage_of(other.pending) == storage_of(x); };
    if (light_node_of(x) && std::ranges::none_of(program_.stores, is_same))
      program_.stores.push_back({value, x, target.defined() ? target : empty_like(x)});
  }

  void keep_together(int64_t multiple) { program_.pack = std::gcd(program_.pack, multiple); }

  Index child_of(int parent) const {
    Index child = program_.indices[parent];
    child.parent = parent;
    child.axes.clear();
    child.offset = 0;
    child.window.reset();
    return child;
  }

  // A pack's places must not cross a multiple of that. Those of its pairs may be half as many.
  void keep_within(const Index& index, int64_t multiple) {
    if (!index.is_uniform) keep_together(index.pair_step == 1 ? 2 * multiple : multiple);
  }

  int strided_index(int parent, const Shape& shape, const Layout& layout) {
    Index index = child_of(parent);
    index.axes = merged_axes(shape, layout.strides);
    index.offset = layout.offset;
    const Index::Axis inner = index.axes[0];
    if (index.axes.size() == 1 && inner.stride == 1 && index.offset == 0) return parent;
    if (index.axes.size() > 1 || inner.stride != 0) keep_within(index, inner.size);
    const bool spreads_pairs = index.pair_step == 1 && inner.stride == 2 && !index.is_uniform;
    if (spreads_pairs) std::tie(index.pair_step, index.is_odd) = std::pair(2, index.offset % 2 == 1);
    if (inner.stride > 1 && !spreads_pairs && !index.is_uniform) keep_together(1);
    index.is_uniform = index.is_uniform || inner.stride == 0;
    keep_within(index, spreads_pairs ? index.offset / 2 * 2 : index.offset);
    for (size_t axis = 0; axis < index.axes.size(); ++axis) {
      if (axis > 0) keep_within(index, index.axes[axis].stride);
      index.repeats = index.repeats || index.axes[axis].stride == 0;
    }
    return number_of(program_.indices, std::move(index));
  }

  int window_index(int parent, const Index::Window& window) {
    Index index = child_of(parent);
    index.window = window;
    index.has_gaps = true;
    if (window.is_every_other() && index.pair_step == 0 && !index.is_uniform) {
      index.pair_step = 1;
    } else {
      keep_within(index, std::gcd(window.row, std::gcd(window.begin, window.end)));
    }
    return number_of(program_.indices, std::move(index));
  }

  int value_of(const Tensor& x, const Place& place) {
    const bool is_in_step = place.index == 0 && x.numel() == program_.count;
    if (!light_node_of(x) || (!is_in_step && !place.is_sparse && is_worth_storing(x))) {
      materialize(x);
      if (program_.indices[place.index].pair_step == 2) keep_within(program_.indices[place.index], x.numel());
      return number_of(program_.values, {Value::Kind::kLoad, place.index, x.dtype(), x});
    }
    const std::tuple key(storage_of(x), place.index, place.is_whole);
    if (const auto known = values_.find(key); known != values_.end()) return known->second;
    const std::shared_ptr<const GraphNode> node = held_.emplace_back(light_node_of(x));
    const bool is_stored = is_in_step && is_worth_storing(x);
    const int value = values_[key] = value_of(node, place);
    if (is_stored) store(x, value);
    if (thread_context().watcher != nullptr) number_of(program_.ops, node->label.op);
    return value;
  }

  int value_of(const std::shared_ptr<const GraphNode>& node, const Place& place) {
    if (const auto* op = node->as<Pointwise>()) return value_of(node, *op, place);
    if (const auto* op = node->as<Strided>()) return value_of(node, *op, place);
    return value_of(node, std::any_cast<const Concatenation&>(node->op), place);
  }

  int value_of(const std::shared_ptr<const GraphNode>& node, const Pointwise& op, const Place& place) {
    const int64_t count = numel_of(node->shape);
    Value value{
        .kind = Value::Kind::kMap, .index = place.index, .dtype = node->dtype, .rule = op.rule, .is_cast = op.is_cast};
    for (const Tensor& operand : node->operands) {
      Place own = place;
      if (operand.defined() && operand.numel() < count)
        own.index = strided_index(place.index, {count / operand.numel(), operand.numel()}, {{0, 1}});
      value.operands.push_back(operand.defined() ? value_of(operand, own) : -1);
    }
    if (op.key.defined()) {
      const int run = strided_index(place.index, {count / op.drop.run, op.drop.run}, {{1, 0}});
      if (program_.indices[run].is_in_pairs()) keep_together(1);
      value.operands[1] =
          number_of(program_.values, {Value::Kind::kDraw, run, DType::kFloat32, op.key, {.b = op.drop.probability}});
    }
    if (node->awaits_check && place.is_whole && std::ranges::count(program_.checked, node) == 0) {
      value.watch = op.watch;
      program_.checked.push_back(node);
    }
    return number_of(program_.values, std::move(value));
  }

  int value_of(const std::shared_ptr<const GraphNode>& node, const Strided& op, const Place& place) {
    const Tensor& base = node->operands[0];
    int64_t distinct = 1;
    for (const Index::Axis& axis : merged_axes(node->shape, op.layout.strides))
      distinct *= axis.stride != 0 ? axis.size : 1;
    // These are put in order first, or the whole program would take one element at a time.
    const bool is_small_and_scattered = is_large(program_.count) && 8 * distinct <= numel_of(node->shape) &&
                                        merged_axes(node->shape, op.layout.strides)[0].stride > 1;
    if (is_small_and_scattered || (!place.is_sparse && is_large_transposition(*node))) {
      const View ordered = in_order({base, node->shape, op.layout});
      return value_of(ordered.base, {strided_index(place.index, ordered.shape, ordered.layout)});
    }
    return value_of(base,
                    {strided_index(place.index, node->shape, op.layout), place.is_whole && distinct == base.numel(),
                     place.is_sparse || 4 * distinct <= base.numel()});
  }

  int value_of(const std::shared_ptr<const GraphNode>& node, const Concatenation& op, const Place& place) {
    const int64_t inner = strides_of(node->shape)[op.axis];
    const bool is_in_packs = program_.pack > 2 && node->operands[0].size(op.axis) * inner % 4 == 0;
    Value value{Value::Kind::kSelect, place.index, node->dtype};
    for (size_t i = 0; i < op.begins.size(); ++i) {
      const Tensor& part = node->operands[i];
      // Each element works out its place in every part. So such a part would slow the others, and they would slow it.
      if (is_large(program_.count) && 2 * part.numel() <= program_.count && is_in_packs && breaks_packs(part))
        materialize(part);
      Place own = place;
      own.index = window_index(place.index, {node->shape[op.axis] * inner, op.begins[i] * inner,
                                             (op.begins[i] + part.size(op.axis)) * inner});
      value.windows.push_back(own.index);
      value.operands.push_back(value_of(part, own));
    }
    return number_of(program_.values, std::move(value));
  }

  Program program_;
  std::set<const Storage*> members_;
  std::set<const Storage*> streams_;  // the members that are loaded, and as large as the program
  std::map<const Storage*, int> readers_within_;
  std::map<std::tuple<const Storage*, int, bool>, int> values_;
  // So that no storage above ends, and gives its address to another.
  std::vector<std::shared_ptr<const GraphNode>> held_;
};

}  // namespace

std::vector<Tensor> Request::roots() const {
  std::vector<Tensor> all = stored;
  all.insert(all.end(), checked.begin(), checked.end());
  all.insert(all.end(), terms.begin(), terms.end());
  return all;
}

bool Program::Value::operator==(const Value& other) const {
  const auto members = [](const Value& value) {
    return std::tie(value.kind, value.index, value.dtype, value.rule, value.watch, value.is_cast, value.operands,
                    value.windows);
  };
  // 0 and -0 are equal, and as constants they give other results.
  return members(*this) == members(other) && std::signbit(rule.b) == std::signbit(other.rule.b) &&
         (!tensor.defined() || (storage_of(tensor) == storage_of(other.tensor) &&
                                tensor.impl().byte_offset == other.tensor.impl().byte_offset));
}

int64_t Program::largest_tensor() const {
  int64_t largest = std::max(count, 64 * width);  // threads that sum columns look some rows past the last
  for (const Value& value : values) largest = std::max(largest, value.tensor.defined() ? value.tensor.numel() : 0);
  for (const Index& index : indices) {
    int64_t last = index.offset;
    for (const Index::Axis& axis : index.axes) last += (axis.size - 1) * axis.stride;
    largest = std::max({largest, last, index.window ? index.window->row : 0});
  }
  return largest;
}

bool is_large_transposition(const GraphNode& node) {
  const Strided* view = node.as<Strided>();
  if (view == nullptr || !node.device.is_cuda() || !is_large(numel_of(node.shape))) return false;
  const std::vector<Index::Axis> axes = merged_axes(node.shape, view->layout.strides);
  const auto read = std::ranges::find(axes, 1, &Index::Axis::stride);
  return axes[0].stride > 1 && read != axes.end() && std::min(axes[0].size, read->size) >= kLeastTransposedSide;
}

Program lower(const Request& request) { return Lowering(request).take(); }

}  // namespace mezzo
