#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

class ModelState;
class Revision;
struct Site;

// One entry of the tape: an op, or a leaf.
struct Node {
  Node(const Tensor& output, std::string_view op_name);
  ~Node();
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  bool is_leaf() const { return total.defined(); }
  // For a leaf.
  Accumulation accumulation_of(const Tensor& gradient) const;

  uint64_t sequence;  // by Allocation::next_serial(), so above that of each input
  std::string op;
  std::string layer;
  std::string_view pattern;
  Shape shape;
  DType dtype;
  std::vector<std::shared_ptr<Node>> inputs;  // null where no gradient is wanted
  std::function<void(Gradients&)> backward;   // empty once it has run
  // In place of that, for a module that keeps no tape: runs it again. `inputs` are those of the tape that it makes.
  std::function<Tensor()> recompute;
  // For fusion: whether its backward function only adds nodes to the graph, and how many entries have yet to send to
  // it.
  bool is_light = false;
  std::atomic<int> senders = 0;
  Site* site = nullptr;               // which chose the type of its output
  const ModelState* model = nullptr;  // that ran it, or whose parameter it is; only to tell models apart
  Tensor total;
  // For a parameter: its model's marks of which parameters the step has reached, and its place among them.
  Tensor reached;
  int64_t slot = 0;
  std::weak_ptr<Revision> revision;
  // What `total` is multiplied by, from an optimizer's backward until its step. Undefined while it is the true
  // gradient.
  Tensor scale;
  bool has_true_gradient = false;
  bool frozen = false;  // a leaf that takes no gradient for now
};

// Above the sequence of every entry so far, and not above that of any later one.
uint64_t end_of_tape();

// Gives `output` one entry in place of all from `start` on, which `again` must make anew.
Tensor record_recomputed(const Tensor& output, uint64_t start, std::function<Tensor()> again);

// `map` of x, on the tape, where `transposed` is its transpose.
Tensor record_linear(std::string_view op, const Tensor& x, const LinearMap& map, const LinearMap& transposed);

// Calls `work` once for each use of a leaf, and once for each op, on the tape behind `root`.
void walk_tape(const Node& root, const std::function<void(const Node&)>& work);

}  // namespace mezzo
