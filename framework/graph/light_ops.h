#pragma once

#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/kernels/map.h"
#include "mezzo/framework/kernels/strided.h"

namespace mezzo {

// The nodes that generated kernels hold: pointwise ops, casts, views and concatenation. They see their results and
// operands as flat arrays, so a reshape is no node.

// Of the operands a, b and third of a Map. Those that are shorter than the result repeat.
struct Pointwise {
  MapRule rule{};
  // Backward needs none: an inf there reaches a parameter's gradient.
  std::optional<MapWatch> watch;
  bool is_cast = false;  // so the rule leaves a as it is
  // With a key, b is dropout's factor.
  Tensor key;
  DropRule drop{};
};

// Of one operand, the base.
struct Strided {
  Layout layout;
  // No user has a handle to the base, so a tensor may share its memory.
  bool is_private = false;
  bool rest_is_zero = false;  // of the base
};

// Each operand lies at its place along the axis, with zeros in any gaps.
struct Concatenation {
  int axis;
  std::vector<int64_t> begins;
};

// Null unless a light node is pending on x.
std::shared_ptr<const GraphNode> light_node_of(const Tensor& x);

// What one kernel should hold at most. Each load takes up to eight of a thread's registers.
inline constexpr int kMostNodes = 48;
inline constexpr int kMostLoads = 16;
// Whether it, and what is pending behind it, is more than that.
bool is_too_large(const GraphNode& node);

// These return a pending tensor; with fusion off, a computed one. None is on the tape.
Tensor add_light_node(std::any op, std::vector<Tensor> operands, const Shape& shape, DType dtype);
Tensor pointwise(const Pointwise& op, std::vector<Tensor> operands, const Shape& shape, DType dtype);
// In a's shape, and with no watch.
Tensor pointwise(Op op, const Tensor& a, const Tensor& b, DType dtype = DType::kFloat32);
Tensor pending_cast(const Tensor& x, DType dtype, const std::optional<MapWatch>& watch = {});
Tensor dropped(const Tensor& x, const Tensor& key, DropRule rule);

// A hint that x has a reader outside the graph. The kernel that computes it then stores it, unless that costs more
// than computing it again.
void expect_reuse(const Tensor& x);

// A tuned kernel has computed the light nodes that are pending on y, with their overflow checks.
void note_checked(const Tensor& y);

// The two terms, if x is a pending sum of gradients of its own shape.
std::optional<std::pair<Tensor, Tensor>> terms_of(const Tensor& x);

// The same values, in the narrower type that they are yet to be widened from, if there is one.
Tensor before_widening(const Tensor& x);

}  // namespace mezzo
