#include "mezzo/ops/fusion/light_patterns.h"

#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// A node of two operands, in either order.
struct BinaryNode {
  Tensor x;
  Tensor other;
  bool checks_x;
  bool checks_other;
};

// Those ways to read y as `x op other` in which x has y's shape, and `other` is stored and is no fixed mask.
std::vector<BinaryNode> readings_of(const Tensor& y, Op op) {
  const auto node = light_node_of(y);
  const Pointwise* own = node ? node->as<Pointwise>() : nullptr;
  if (own == nullptr || own->rule != MapRule{op} || !own->watch || !node->operands[1].defined()) return {};
  const MapWatch& watch = *own->watch;
  if (watch.makes_mask || watch.adds_mask_a || watch.adds_mask_b != 0) return {};
  const std::vector<Tensor>& in = node->operands;
  std::vector<BinaryNode> readings = {{in[1], in[0], watch.checks_b, watch.checks_a},
                                      {in[0], in[1], watch.checks_a, watch.checks_b}};
  std::erase_if(readings, [&](const BinaryNode& reading) {
    return reading.x.shape() != y.shape() || light_node_of(reading.other);
  });
  return readings;
}

// `parts` is how many of the residual, the scale and the bias may still come, the outermost first.
std::optional<EpiloguePass> match_epilogue(const Tensor& y, bool is_checked, int parts) {
  if (!light_node_of(y)) return is_checked ? std::optional(EpiloguePass{y}) : std::nullopt;
  for (int part = parts; part > 0; --part) {
    for (const auto& [x, other, checks_x, checks_other] : readings_of(y, part == 2 ? Op::kMultiply : Op::kAdd)) {
      const bool fits =
          part == 3 ? other.shape() == y.shape() : is_per_channel(other, y) && (part == 2 || x.dtype() == y.dtype());
      std::optional<EpiloguePass> pass = fits ? match_epilogue(x, checks_x, part - 1) : std::nullopt;
      if (!pass) continue;
      Epilogue& epilogue = pass->epilogue;
      if (part == 1) epilogue.bias = other;
      if (part == 2) std::tie(epilogue.scale, epilogue.type_of_product) = std::pair(other, y.dtype());
      if (part == 3) {
        std::tie(epilogue.residual, epilogue.type_of_sum) = std::pair(other.detach(), y.dtype());
        epilogue.residual.impl().provenance.unchecked = checks_other;
      }
      return pass;
    }
  }
  return std::nullopt;
}

}  // namespace

bool is_epilogue_activation(Op op, const Tensor& x, DType dtype) {
  return (op == Op::kRelu || op == Op::kGelu || op == Op::kGeluTanh || op == Op::kSilu) && is_half(dtype) &&
         x.dtype() == dtype && x.rank() > 0 && has_packed_rows(x, x.size(-1));
}

std::optional<Activation> activation_of(const Tensor& y) {
  const auto node = light_node_of(y);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  if (op == nullptr || !node->operands[0].defined()) return std::nullopt;
  const Activation found{op->rule.op, node->operands[0], node->operands[2]};
  const bool has_fitting_dy = found.dy.defined() && found.dy.dtype() == y.dtype() && found.dy.shape() == y.shape();
  const bool fits = op->rule.result == MapResult::kValue ? found.op != Op::kRelu || (op->watch && op->watch->checks_a)
                                                         : has_fitting_dy;
  return fits && is_epilogue_activation(found.op, found.x, y.dtype()) && found.x.shape() == y.shape()
             ? std::optional(found)
             : std::nullopt;
}

bool is_same(const Tensor& a, const Tensor& b) {
  return a.impl().storage == b.impl().storage && a.impl().byte_offset == b.impl().byte_offset && a.shape() == b.shape();
}

std::optional<GatedUnit> gated_unit_of(const Tensor& y) {
  const auto node = light_node_of(y);
  const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
  if (op == nullptr || op->rule != MapRule{Op::kMultiply} || !node->operands[1].defined()) return std::nullopt;
  for (const size_t side : {0, 1}) {
    const std::optional<Activation> activation = activation_of(node->operands[side]);
    const Tensor& up = node->operands[1 - side];
    if (activation && !activation->dy.defined() && activation->x.shape() == y.shape() && up.shape() == y.shape() &&
        activation->x.dtype() == y.dtype() && up.dtype() == y.dtype() && !light_node_of(up) &&
        !light_node_of(activation->x))
      return GatedUnit{activation->op, activation->x, up};
  }
  return std::nullopt;
}

bool is_result_of(const GatedUnit& unit, const Tensor& y) {
  if (!unit.up.defined()) {
    const std::optional<Activation> own = activation_of(y);
    return own && !own->dy.defined() && own->op == unit.op && is_same(own->x, unit.gate);
  }
  const std::optional<GatedUnit> own = gated_unit_of(y);
  return own && own->op == unit.op && is_same(own->gate, unit.gate) && is_same(own->up, unit.up);
}

namespace {

std::optional<GatedUnitGradients> from_gradient_of_gate(const Tensor& of_gate, const std::vector<Tensor>& siblings) {
  // If x is the gradient of a product's factor: dy, and the other factor.
  const auto factors_of = [&](const Tensor& x) -> std::optional<std::pair<Tensor, Tensor>> {
    const auto node = light_node_of(x);
    const Pointwise* op = node ? node->as<Pointwise>() : nullptr;
    if (op == nullptr || op->rule.op != Op::kMultiply || op->rule.result == MapResult::kValue) return std::nullopt;
    const std::pair factors(node->operands[2], node->operands[op->rule.result == MapResult::kGradientOfA ? 1 : 0]);
    const auto fits = [&](const Tensor& each) {
      return each.shape() == of_gate.shape() && each.dtype() == of_gate.dtype();
    };
    return fits(x) && fits(factors.first) && fits(factors.second) ? std::optional(factors) : std::nullopt;
  };
  const std::optional<Activation> activation = activation_of(of_gate);
  const auto factors = activation ? factors_of(activation->dy) : std::nullopt;
  if (!factors || light_node_of(factors->second) || light_node_of(activation->x)) return std::nullopt;
  GatedUnitGradients found{{activation->op, activation->x, factors->second}, factors->first, of_gate};
  for (const Tensor& sibling : siblings) {
    const auto own = factors_of(sibling);
    if (own && is_same(own->first, found.dy) && is_result_of({found.op, found.gate}, own->second))
      found.of_up = sibling;
    if (is_result_of(found, sibling)) found.result = sibling;
  }
  return found.of_up.defined() ? std::optional(found) : std::nullopt;
}

}  // namespace

std::optional<GatedUnitGradients> gated_unit_gradients(const Tensor& wanted, const std::vector<Tensor>& due) {
  for (const Tensor& of_gate : due) {
    std::optional<GatedUnitGradients> found = from_gradient_of_gate(of_gate, due);
    if (found && (is_same(of_gate, wanted) || is_same(found->of_up, wanted))) return found;
  }
  return std::nullopt;
}

std::optional<EpiloguePass> epilogue_of(const Tensor& y) {
  return y.rank() > 0 && has_packed_rows(y, y.size(-1)) ? match_epilogue(y, false, 3) : std::nullopt;
}

}  // namespace mezzo
