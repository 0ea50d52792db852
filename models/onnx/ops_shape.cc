#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

Shape required_integers(NodeCall& call, size_t input, std::string_view attribute = "") {
  const std::optional<Shape> given = call.integers_at(input, attribute);
  if (!given) fail("its input {} is missing", input);
  return *given;
}

OnnxValue shape_value(const NodeCall& call) {
  const int64_t rank = call[0].rank();
  const auto place = [&](int64_t axis) { return std::clamp<int64_t>(axis < 0 ? axis + rank : axis, 0, rank); };
  const int64_t begin = place(call.integer("start", 0));
  const Shape sizes(call[0].shape().begin() + begin,
                    call[0].shape().begin() + std::max(begin, place(call.integer("end", rank))));
  return Tensor::from_integers(sizes, {std::ssize(sizes)});
}

OnnxValue reshape_value(NodeCall& call) {
  Shape shape = required_integers(call, 1, "shape");
  double given = 1;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && !call.flag("allowzero")) shape[axis] = call[0].size(axis);
    if (shape[axis] != -1) given *= static_cast<double>(shape[axis]);
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end() && given > 0)
    *open = static_cast<int64_t>(static_cast<double>(call[0].numel()) / given);
  return call[0].reshaped(shape);
}

OnnxValue flatten_value(const NodeCall& call) {
  const Shape& shape = call[0].shape();
  const int64_t axis = call.integer("axis", 1);
  const auto cut = axis == std::ssize(shape) ? shape.end() : shape.begin() + call[0].axis_from(axis);
  return call[0].reshaped({numel_of({shape.begin(), cut}), numel_of({cut, shape.end()})});
}

OnnxValue squeeze_value(NodeCall& call) {
  Shape shape = call[0].shape();
  const std::optional<Shape> axes = call.integers_at(1, "axes");
  for (const int64_t axis : axes.value_or(Shape())) {
    require(call[0].size(axis) == 1, "axis {} of shape {} is not of size 1", axis, call[0].shape());
    shape[call[0].axis_from(axis)] = -1;
  }
  std::erase(shape, axes ? -1 : 1);
  return call[0].reshaped(shape);
}

OnnxValue unsqueezed(const OnnxValue& x, Shape axes) {
  Shape shape = x.shape();
  for (int64_t& axis : axes) axis += axis < 0 ? x.rank() + std::ssize(axes) : 0;
  std::ranges::sort(axes);
  for (const int64_t axis : axes) {
    require(axis >= 0 && axis <= std::ssize(shape), "shape {} has no place {} for an axis", x.shape(), axis);
    shape.insert(shape.begin() + axis, 1);
  }
  return x.reshaped(shape);
}

// Where the last axis stays last, as among attention's heads, the ops that follow want the new order too.
OnnxValue transposed_by(const NodeCall& call, const std::vector<int>& axes) {
  const OnnxValue turned = call[0].transposed(axes);
  const bool keeps_rows = turned.rank() > 0 && turned.order().back() == turned.rank() - 1 && !turned.is_constant();
  return keeps_rows ? OnnxValue(turned.compact(plain_order(turned.rank()))).expanded(turned.shape()) : turned;
}

OnnxValue transpose_value(const NodeCall& call) {
  const AxisOrder forward = plain_order(call[0].rank());
  std::vector<int> axes;
  for (const int64_t axis : call.integers("perm", {forward.rbegin(), forward.rend()}))
    axes.push_back(call[0].axis_from(axis));
  return transposed_by(call, axes);
}

OnnxValues parts_of(const OnnxValue& x, int64_t axis, const Shape& lengths) {
  OnnxValues parts;
  int64_t begin = 0;
  for (const int64_t length : lengths) {
    require(length >= 0 && length <= x.size(axis) - begin, "{} are no parts of axis {} of shape {}", lengths, axis,
            x.shape());
    parts.push_back(x.sliced(axis, begin, begin + length));
    begin += length;
  }
  require(begin == x.size(axis), "{} do not add up to axis {} of shape {}", lengths, axis, x.shape());
  return parts;
}

Shape equal_parts(int64_t whole, int64_t length, int64_t count) {
  require(count <= 1 << 16, "it would have {} parts", count);
  Shape lengths(count, length);
  if (count > 0) lengths.back() = whole - (count - 1) * length;
  return lengths;
}

OnnxValues split_value(NodeCall& call) {
  const int64_t axis = call.integer("axis", 0);
  const int64_t count = std::ssize(call.node.outputs);
  return parts_of(call[0], axis,
                  call.integers_at(1, "split")
                      .value_or(equal_parts(call[0].size(axis), ceil_div(call[0].size(axis), count), count)));
}

OnnxValue split_to_sequence(NodeCall& call) {
  const int64_t axis = call.integer("axis", 0);
  const int64_t whole = call[0].size(axis);
  Shape lengths = call.integers_at(1).value_or(Shape{1});
  if (!call.has(1) || call[1].rank() == 0) {
    require(lengths[0] >= 1, "its parts would have a length of {}", lengths[0]);
    const int64_t length = std::clamp<int64_t>(whole, 1, lengths[0]);
    lengths = equal_parts(whole, length, ceil_div(whole, length));
  }
  OnnxValues parts = parts_of(call[0], axis, lengths);
  Shape without = call[0].shape();
  without.erase(without.begin() + call[0].axis_from(axis));
  for (OnnxValue& part : parts) part = call.has(1) || call.flag("keepdims", true) ? part : part.reshaped(without);
  return OnnxValue::sequence(parts);
}

// One beyond the last is a place too, for an insertion.
int64_t place_in_sequence(NodeCall& call, size_t input, int64_t beyond) {
  const int64_t count = std::ssize(call[0].items());
  const int64_t place = call.integer_at(input, "", count - 1 + beyond);
  require(place >= -count && place < count + beyond, "a sequence of {} has no place {}", count, place);
  return place < 0 ? place + count : place;
}

OnnxValue slice_value(NodeCall& call) {
  const Shape begins = required_integers(call, 1, "starts");
  const Shape ends = required_integers(call, 2, "ends");
  const AxisOrder all = plain_order(static_cast<int>(begins.size()));
  const Shape axes = call.integers_at(3, "axes").value_or(Shape(all.begin(), all.end()));
  const Shape steps = call.integers_at(4).value_or(Shape(begins.size(), 1));
  require(ends.size() == begins.size() && axes.size() == begins.size() && steps.size() == begins.size() &&
              std::ranges::count(steps, 0) == 0,
          "it needs a start, an end and a step that is not 0 for each axis");
  OnnxValue x = call[0];
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t length = x.size(axes[i]);
    const int64_t back = steps[i] < 0 ? 1 : 0;
    const auto place = [&](int64_t given, int64_t lowest) {
      return std::max(std::min(given < 0 ? given + length : given, length - back), lowest);
    };
    const int64_t begin = place(begins[i], 0);
    const int64_t end = place(ends[i], -back);
    const int64_t step = std::abs(std::clamp(steps[i], -length - 1, length + 1));
    if (back == 0 || length == 0) {
      x = x.sliced(axes[i], begin, std::max(begin, end), step);
    } else {
      const auto positions =
          arange(static_cast<double>(begin), static_cast<double>(end), static_cast<double>(-step), call.device);
      x = {index_select(x.dense(), x.stored_axis(axes[i]), positions), x.order()};
    }
  }
  return x;
}

OnnxValue tile_value(NodeCall& call) {
  const Shape repeats = required_integers(call, 1);
  require(std::ssize(repeats) == call[0].rank(), "it needs a count for each axis of {}", call[0].shape());
  OnnxValue x = call[0];
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x.shape();
    Shape spread = shape;
    spread.insert(spread.begin() + axis, repeats[axis]);
    x = unsqueezed(x, {axis}).expanded(spread);
    shape[axis] *= repeats[axis];
    x = x.reshaped(shape);
  }
  return x;
}

OnnxValue pad_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const Shape given = required_integers(call, 1, "pads");
  const AxisOrder all = plain_order(x.rank());
  const Shape axes = call.integers_at(3).value_or(Shape(all.begin(), all.end()));
  require(given.size() == 2 * axes.size(), "it needs two widths for each of its {} axes", axes.size());
  if (std::ranges::count(given, 0) == std::ssize(given)) return x;
  Shape widths(2L * x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t pair = x.rank() - 1 - x.stored_axis(axes[i]);
    std::tie(widths[2 * pair], widths[2 * pair + 1]) = std::pair(given[i], given[axes.size() + i]);
  }
  const auto mode = static_cast<PadMode>(call.choice("mode", {"constant", "reflect", "edge", "wrap"}));
  return {pad(x.dense(), widths, mode, call.has(2) && call[2].numel() == 0 ? 0 : call.real_at(2, "value", 0)),
          x.order()};
}

OnnxValue constant_of_shape(NodeCall& call) {
  const onnx::Attribute* given = call.node.attribute("value");
  const Tensor one = given != nullptr ? values_of(given->tensor()) : Tensor::zeros({});
  OnnxValue value = reshape(one, {}).to(call.device);
  return value.expanded(required_integers(call, 0));
}

OnnxValue range_value(NodeCall& call) {
  const bool is_real = is_floating(call[0].dtype());
  const auto at = [&](size_t input) {
    return is_real ? static_cast<double>(call.real_at(input)) : static_cast<double>(call.integer_at(input));
  };
  return arange(at(0), at(1), at(2), call.device, is_real ? DType::kFloat32 : call[0].dtype());
}

// Both move blocks of pixels between an image's plane and its channels.
OnnxValue depth_to_space(const NodeCall& call, bool to_space) {
  const OnnxValue& x = call[0];
  const int64_t block = call.integer("blocksize", 0);
  require(x.rank() == 4 && block >= 1 && block < 1 << 16, "blocks of {} do not suit shape {}", block, x.shape());
  const auto [n, channels, height, width] = std::array{x.size(0), x.size(1), x.size(2), x.size(3)};
  const bool channels_first = call.choice("mode", {"DCR", "CRD"}) == 1;
  if (!to_space) {
    const OnnxValue blocks = x.reshaped({n, channels, height / block, block, width / block, block});
    return blocks.transposed(channels_first ? std::vector{0, 1, 3, 5, 2, 4} : std::vector{0, 3, 5, 1, 2, 4})
        .reshaped({n, channels * block * block, height / block, width / block});
  }
  const int64_t left = channels / block / block;
  const OnnxValue blocks = channels_first
                               ? x.reshaped({n, left, block, block, height, width}).transposed({0, 1, 4, 2, 5, 3})
                               : x.reshaped({n, block, block, left, height, width}).transposed({0, 3, 4, 1, 5, 2});
  return blocks.reshaped({n, left, height * block, width * block});
}

// Its inputs are the condition, the outputs of the branch for true, and those of the other.
OnnxValues choose_branch(NodeCall& call) {
  const int64_t count = std::ssize(call.node.outputs);
  const auto first = call.inputs.begin() + (call.integer_at(0) != 0 ? 1 : 1 + count);
  return {first, first + count};
}

}  // namespace

OnnxOps shape_ops() {
  using Call = NodeCall&;
  return {
      {"Shape", {shape_value, 1}},
      {"Size", {[](Call call) { return Tensor::from_integers({call[0].numel()}, {}); }, 1}},
      {"Reshape", {reshape_value, 2}},
      {"Flatten", {flatten_value, 1}},
      {"Squeeze", {squeeze_value, 2}},
      {"Unsqueeze", {[](Call call) { return unsqueezed(call[0], required_integers(call, 1, "axes")); }, 2}},
      {"Transpose", {transpose_value, 1}},
      {".SwapLastAxes",
       {[](Call call) { return transposed_by(call, with_last(plain_order(call[0].rank()), {call[0].rank() - 2})); },
        1}},
      {"Expand", {[](Call call) { return call[0].expanded(required_integers(call, 1)); }, 2}},
      {"Concat", {[](Call call) { return joined(call.narrowed_inputs(), call.integer("axis", 0)); }, kAnyCount}},
      {"Split", {split_value, 2, kAnyCount}},
      {"Slice", {slice_value, 5}},
      {"Tile", {tile_value, 2}},
      {"Pad", {pad_value, 4}},
      {"ConstantOfShape", {constant_of_shape, 1}},
      {"Range", {range_value, 3}},
      {"DepthToSpace", {[](Call call) { return depth_to_space(call, true); }, 1}},
      {"SpaceToDepth", {[](Call call) { return depth_to_space(call, false); }, 1}},
      {"If", {choose_branch, kAnyCount, kAnyCount}},

      {"SplitToSequence", {split_to_sequence, 2}},
      {"SequenceEmpty", {[](Call) { return OnnxValue::sequence({}); }, 0}},
      {"SequenceConstruct",
       {[](Call call) {
          require(std::ranges::none_of(call.inputs, &OnnxValue::is_sequence), "a sequence holds tensors alone");
          return OnnxValue::sequence(call.inputs);
        },
        kAnyCount}},
      {"SequenceAt", {[](Call call) { return call[0].items()[place_in_sequence(call, 1, 0)]; }, 2}},
      {"SequenceInsert",
       {[](Call call) {
          require(!call[1].is_sequence(), "a sequence holds tensors alone");
          OnnxValues items = call[0].items();
          items.insert(items.begin() + place_in_sequence(call, 2, 1), call[1]);
          return OnnxValue::sequence(items);
        },
        3}},
      {"ConcatFromSequence",
       {[](Call call) {
          OnnxValues items = call[0].items();
          for (OnnxValue& item : items)
            item = call.flag("new_axis") ? unsqueezed(item, {call.integer("axis", 0)}) : item;
          return joined(items, call.integer("axis", 0));
        },
        1}},
  };
}

}  // namespace mezzo
