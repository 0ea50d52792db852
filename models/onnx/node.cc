#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

bool OnnxNode::reads_elements_of(size_t input) const {
  if (op == "Shape" || op == "Size" || op == "RandomUniformLike" || op == "RandomNormalLike") return false;
  return input != 1 || (op != "CastLike" && op != ".DropPath");
}

const onnx::Attribute* OnnxNode::attribute(std::string_view name) const {
  const auto found = std::ranges::find(written->attribute(), name, &onnx::Attribute::name);
  return found != written->attribute().end() ? &*found : nullptr;
}

std::string OnnxNode::description() const {
  const std::string& name =
      written->name().empty() && written->output_size() > 0 ? written->output(0) : written->name();
  return fmt::format("{:?}", name.substr(0, 200));
}

const OnnxValue& NodeCall::operator[](size_t input) const {
  require(has(input), "its input {} is missing", input);
  return inputs[input];
}

int64_t NodeCall::integer(std::string_view name, int64_t otherwise) const {
  const onnx::Attribute* found = node.attribute(name);
  return found != nullptr ? found->integer() : otherwise;
}

float NodeCall::real(std::string_view name, float otherwise) const {
  const onnx::Attribute* found = node.attribute(name);
  return found != nullptr ? found->real() : otherwise;
}

Shape NodeCall::integers(std::string_view name, const Shape& otherwise) const {
  const onnx::Attribute* found = node.attribute(name);
  if (found == nullptr) return otherwise;
  return found->has_integer() && found->integers().empty() && found->kind() == onnx::Attribute::one_integer
             ? Shape{found->integer()}
             : Shape(found->integers().begin(), found->integers().end());
}

int NodeCall::choice(std::string_view name, std::initializer_list<std::string_view> choices) const {
  const onnx::Attribute* found = node.attribute(name);
  if (found == nullptr) return 0;
  const auto* place = std::ranges::find(choices, found->text());
  require(place != choices.end(), "its {} is {:?}, and Mezzo has {}", name, found->text(),
          fmt::join(choices.begin(), choices.end(), ", "));
  return static_cast<int>(place - choices.begin());
}

std::optional<Shape> NodeCall::integers_at(size_t input, std::string_view attribute) {
  if (!has(input)) return node.attribute(attribute) != nullptr ? std::optional(integers(attribute)) : std::nullopt;
  has_read_data = has_read_data || !inputs[input].is_constant();
  return inputs[input].integers();
}

std::optional<std::vector<float>> NodeCall::reals_at(size_t input, std::string_view attribute) {
  if (has(input)) {
    has_read_data = has_read_data || !inputs[input].is_constant();
    return inputs[input].reals();
  }
  const onnx::Attribute* found = node.attribute(attribute);
  if (found == nullptr) return std::nullopt;
  return found->reals().empty() ? std::vector{found->real()}
                                : std::vector(found->reals().begin(), found->reals().end());
}

int64_t NodeCall::integer_at(size_t input, std::string_view attribute, std::optional<int64_t> otherwise) {
  const Shape given = integers_at(input, attribute).value_or(otherwise ? Shape{*otherwise} : Shape());
  require(given.size() == 1, "its input {} must be one number", input);
  return given[0];
}

float NodeCall::real_at(size_t input, std::string_view attribute, std::optional<float> otherwise) {
  const std::vector<float> given =
      reals_at(input, attribute).value_or(otherwise ? std::vector{*otherwise} : std::vector<float>());
  require(given.size() == 1, "its input {} must be one number", input);
  return given[0];
}

OnnxValues NodeCall::narrowed_inputs(Dependence up_to) const {
  std::optional<DType> common;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const DType own = (*this)[i].dtype(); dependences[i] == Dependence::kData && is_floating(own))
      common = common_type(common.value_or(own), own);
  }
  OnnxValues values = inputs;
  for (size_t i = 0; common && i < inputs.size(); ++i) {
    if (dependences[i] <= up_to) values[i] = inputs[i].narrowed(*common);
  }
  return values;
}

const OnnxOps& onnx_ops() {
  static const OnnxOps all = [] {
    OnnxOps ops;
    for (const auto part : {pointwise_ops, shape_ops, index_ops, reduction_ops, matrix_ops, norm_ops, image_ops,
                            attention_ops, recurrent_ops, random_ops})
      ops.merge(part());
    return ops;
  }();
  return all;
}

OnnxValue joined(const OnnxValues& parts, int64_t axis) {
  require(!parts.empty() && std::ranges::none_of(parts, &OnnxValue::is_sequence), "it needs tensors to join");
  const OnnxValue& largest = *std::ranges::max_element(parts, {}, &OnnxValue::stored_numel);
  std::vector<Tensor> tensors;
  // PyTorch lets an empty vector join anything.
  for (const OnnxValue& part : parts) {
    if (part.shape() != Shape{0} || largest.rank() == 1) tensors.push_back(part.dense(largest.order()));
  }
  return {tensors.size() == 1 ? tensors[0] : concatenate(tensors, largest.stored_axis(axis)), largest.order()};
}

OnnxValue combine(const OnnxValues& values, const std::function<Tensor(const std::vector<Tensor>&)>& op) {
  Shape shape;
  for (const OnnxValue& value : values) {
    require(!value.is_sequence(), "a sequence stands where a tensor must");
    const std::optional<Shape> both = broadcast_shape(shape, value.shape());
    require(both.has_value(), "shapes {} and {} do not broadcast", shape, value.shape());
    shape = *both;
  }
  const auto rank = static_cast<int>(shape.size());
  const OnnxValue& largest = *std::ranges::max_element(
      values, {}, [](const OnnxValue& value) { return std::pair(value.stored_numel(), value.rank()); });
  const AxisOrder order = largest.with_rank(rank).order();
  std::vector<Tensor> tensors;
  for (const OnnxValue& value : values) {
    // The kernels repeat what is the end of the shape, so a vector stays the parameter that it is.
    const bool is_the_end =
        value.rank() == 0 || (value.rank() == 1 && order.back() == rank - 1 && value.rank() < largest.rank());
    tensors.push_back(is_the_end ? value.compact() : value.with_rank(rank).compact(order));
  }
  const Tensor result = op(tensors);
  Shape stored = result.shape();
  stored.insert(stored.begin(), shape.size() - stored.size(), 1);
  return OnnxValue(stored == result.shape() ? result : reshape(result, stored), order).expanded(shape);
}

}  // namespace mezzo
