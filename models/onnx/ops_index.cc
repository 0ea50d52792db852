#include "mezzo/models/onnx/node.h"

#include <charconv>

#include "mezzo/models/onnx/annotations.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/embedding/embedding.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/index/scattering.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// The device could not say which is wrong.
void check_constant_indices(const OnnxValue& indices, int64_t length) {
  for (const int64_t index : indices.is_constant() ? indices.integers() : Shape())
    require(index >= -length && index < length, "an axis of {} has no position {}", length, index);
}

OnnxValue look_up_rows(const NodeCall& call) {
  const OnnxValue& table = call[0];
  Tensor ids = call[1].compact(plain_order(call[1].rank()));
  // PyTorch's embedding takes none that is negative.
  if (source_of(*call.node.written) != "embedding")
    ids = where(ids < 0, ids + whole_number(table.size(0), call.device), ids);
  Tensor rows = embedding(ids, table.plain());
  const std::string padding = property_of(call.node.written->property(), kPaddingKey);
  if (int64_t row = 0; std::from_chars(padding.data(), padding.data() + padding.size(), row).ec == std::errc())
    rows = where(unsqueeze(is_equal(ids, whole_number(row, call.device)), -1), rows.detach(), rows);
  Shape shape = call[1].shape();
  shape.push_back(table.size(1));
  return OnnxValue(rows).expanded(shape);
}

OnnxValue gather_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const OnnxValue& indices = call[1];
  const int axis = x.axis_from(call.integer("axis", 0));
  check_constant_indices(indices, x.size(axis));
  if (indices.rank() == 0 && indices.is_constant()) {
    const int64_t position = (call.integer_at(1) + x.size(axis)) % x.size(axis);
    Shape shape = x.shape();
    shape.erase(shape.begin() + axis);
    return x.sliced(axis, position, position + 1).reshaped(shape);
  }
  if (axis == 0 && x.rank() == 2 && call.dependences[0] == Dependence::kWeights && is_floating(x.dtype()) &&
      !is_floating(indices.dtype()))
    return look_up_rows(call);
  if (indices.rank() == 1) return {index_select(x.dense(), x.stored_axis(axis), indices.plain()), x.order()};
  return index_select(x.plain(), axis, indices.plain());
}

// One tensor for each of the first axes of the data.
std::vector<Tensor> index_tuples(const NodeCall& call, int64_t batch_axes) {
  const OnnxValue& given = call[1];
  require(batch_axes >= 0 && batch_axes < given.rank() && given.size(-1) <= call[0].rank(),
          "indices of shape {} do not suit {}", given.shape(), call[0].shape());
  const Tensor all = given.plain();
  std::vector<Tensor> indices;
  for (int64_t axis = 0; axis < batch_axes; ++axis) {
    Shape shape(given.rank() - 1, 1);
    shape[axis] = given.size(axis);
    indices.push_back(reshape(arange(0, static_cast<double>(shape[axis]), 1, call.device), shape));
  }
  for (int64_t i = 0; i < given.size(-1); ++i)
    indices.push_back(given.size(-1) == 1 ? squeeze(all, -1) : select(all, -1, i));
  return indices;
}

Combining combining_of(const NodeCall& call) {
  return static_cast<Combining>(call.choice("reduction", {"none", "add", "mul", "max", "min"}));
}

// PyTorch exports a write into a slice so. As a concatenation it fuses, and keeps the order of the axes.
std::optional<OnnxValue> with_slice_replaced(const NodeCall& call) {
  const OnnxValue& x = call[0];
  const OnnxValue& rows = call[1];
  if (combining_of(call) != Combining() || !rows.is_constant() || rows.rank() != 2 || rows.size(1) != 1 ||
      rows.numel() == 0 || x.rank() == 0)
    return std::nullopt;
  Shape shape = x.shape();
  shape[0] = rows.size(0);
  const Shape places = rows.integers();
  const int64_t begin = places.front();
  const auto skips = [](int64_t place, int64_t next) { return next - 1 != place; };
  if (call[2].shape() != shape || begin < 0 || begin > x.size(0) - shape[0] ||
      std::ranges::any_of(places, [](int64_t place) { return place < 0; }) ||
      std::ranges::adjacent_find(places, skips) != places.end())
    return std::nullopt;
  OnnxValues parts = {call[2]};
  if (begin > 0) parts.insert(parts.begin(), x.sliced(0, 0, begin));
  if (begin + shape[0] < x.size(0)) parts.push_back(x.sliced(0, begin + shape[0], x.size(0)));
  return joined(parts, 0);
}

OnnxValue scatter_nd_value(const NodeCall& call) {
  if (std::optional<OnnxValue> replaced = with_slice_replaced(call)) return *std::move(replaced);
  return index_put_with(combining_of(call), call[0].plain(), index_tuples(call, 0), call[2].plain());
}

OnnxValue place_of_extreme(const NodeCall& call, float sign) {
  const OnnxValue& x = call[0];
  const int axis = x.axis_from(call.integer("axis", 0));
  const bool takes_last = call.flag("select_last_index");
  const Tensor values = sign > 0 ? x.plain() : -x.plain().to(is_floating(x.dtype()) ? x.dtype() : DType::kInt64);
  const Tensor place =
      argmax(takes_last ? flip(values, {axis}) : values, axis, call.flag("keepdims", true)).to(DType::kInt64);
  return takes_last ? whole_number(x.size(axis) - 1, call.device) - place : place;
}

OnnxValue cumsum_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const int axis = x.stored_axis(call.integer_at(1));
  const auto turned = [&](const Tensor& each) { return call.flag("reverse") ? flip(each, {axis}) : each; };
  Tensor sums = cumsum(turned(x.dense()), axis);
  if (call.flag("exclusive") && x.numel() > 0) {
    Shape shift(2L * (x.rank() - axis));
    shift.end()[-2] = 1, shift.back() = -1;
    sums = pad(sums, shift);
  }
  return {turned(is_floating(x.dtype()) ? sums : sums.to(x.dtype())), x.order()};
}

OnnxValue triangle_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const Tensor rows = unsqueeze(arange(0, static_cast<double>(x.size(-2)), 1, call.device), 1);
  const Tensor distance = arange(0, static_cast<double>(x.size(-1)), 1, call.device) - rows;
  const Tensor diagonal = whole_number(call.integer_at(1, "", 0), call.device);
  return where(call.flag("upper", true) ? distance >= diagonal : distance <= diagonal, x.plain(),
               Tensor::zeros({}, x.dtype(), call.device));
}

OnnxValue one_hot_value(NodeCall& call) {
  const int64_t depth = call.integer_at(1);
  const Tensor indices = unsqueeze(call[0].plain().to(DType::kInt64), -1);
  const Tensor wrapped = where(indices < 0, indices + whole_number(depth, call.device), indices);
  const Tensor values = call[2].plain();
  const OnnxValue last = where(is_equal(wrapped, arange(0, static_cast<double>(depth), 1, call.device)),
                               select(values, 0, 1), select(values, 0, 0));
  return {last.dense(), with_last(plain_order(last.rank()), {last.axis_from(call.integer("axis", -1))})};
}

}  // namespace

OnnxOps index_ops() {
  using Call = NodeCall&;
  return {
      {"Gather", {gather_value, 2}},
      {"GatherElements",
       {[](Call call) {
          const int axis = call[0].axis_from(call.integer("axis", 0));
          check_constant_indices(call[1], call[0].size(axis));
          return gather(call[0].plain(), axis, call[1].plain());
        },
        2}},
      {"GatherND",
       {[](Call call) { return pick_by_indices(call[0].plain(), index_tuples(call, call.integer("batch_dims", 0))); },
        2}},
      {"ScatterElements",
       {[](Call call) {
          return scatter_with(combining_of(call), call[0].plain(), call[0].axis_from(call.integer("axis", 0)),
                              call[1].plain(), call[2].plain());
        },
        3}},
      {"ScatterND", {scatter_nd_value, 3}},
      {"TopK",
       {[](Call call) {
          const Sorted top = topk(call[0].plain(), call.integer_at(1, "k"), call[0].axis_from(call.integer("axis", -1)),
                                  call.flag("largest", true));
          return OnnxValues{top.values, top.indices};
        },
        2, 2}},
      {"ArgMax", {[](Call call) { return place_of_extreme(call, 1); }, 1}},
      {"ArgMin", {[](Call call) { return place_of_extreme(call, -1); }, 1}},
      {"CumSum", {cumsum_value, 2}},
      {"Trilu", {triangle_value, 2}},
      {"OneHot", {one_hot_value, 3}},
  };
}

}  // namespace mezzo
