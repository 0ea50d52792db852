#include "mezzo/models/onnx/value.h"

#include <algorithm>
#include <numeric>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

constexpr int kMostAxes = 16;

void check_size(const Shape& shape) {
  double count = 1;
  for (const int64_t size : shape) count *= size >= 0 ? std::max(static_cast<double>(size), 1.0) : NAN;
  require(count <= 0x1p36 && shape.size() <= kMostAxes, "no tensor can have the shape {}: it would fill the memory",
          shape);
}

Shape in_order(const Shape& shape, const AxisOrder& order) {
  Shape sizes;
  for (const int axis : order) sizes.push_back(shape[axis]);
  return sizes;
}

// Along axes of one element, any order is the same.
AxisOrder without_single_axes(AxisOrder order, const Shape& shape) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  return order;
}

}  // namespace

AxisOrder plain_order(int rank) {
  AxisOrder order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

AxisOrder with_last(AxisOrder order, const std::vector<int>& axes) {
  for (const int axis : axes) {
    require(std::erase(order, axis) == 1, "a tensor of {} axes has no axis {}", order.size(), axis);
    order.push_back(axis);
  }
  return order;
}

OnnxValue::OnnxValue(Tensor tensor, AxisOrder order)
    : tensor_(std::move(tensor)),
      order_(std::move(order)),
      shape_(order_.size()),
      dtype_(tensor_.dtype()),
      exists_(true) {
  require(tensor_.rank() == rank() && rank() <= kMostAxes, "a tensor of shape {} should have {} axes, and at most {}",
          tensor_.shape(), rank(), kMostAxes);
  for (int axis = 0; axis < rank(); ++axis) shape_[order_[axis]] = tensor_.size(axis);
}

OnnxValue OnnxValue::sequence(std::vector<OnnxValue> items) {
  OnnxValue value;
  value.exists_ = true;
  value.items_ = std::make_shared<std::vector<OnnxValue>>(std::move(items));
  return value;
}

int64_t OnnxValue::numel() const { return numel_of(shape_); }

int OnnxValue::axis_from(int64_t axis) const {
  require(axis >= -rank() && axis < rank(), "a tensor of shape {} has no axis {}", shape_, axis);
  return static_cast<int>(axis < 0 ? axis + rank() : axis);
}

int OnnxValue::stored_axis(int64_t axis) const {
  return static_cast<int>(std::ranges::find(order_, axis_from(axis)) - order_.begin());
}

const std::vector<OnnxValue>& OnnxValue::items() const {
  require(is_sequence(), "a tensor stands where a sequence must");
  return *items_;
}

Tensor OnnxValue::stored() const {
  require(!is_sequence(), "a sequence stands where a tensor must");
  if (!constant_ || !device_) return tensor_;
  Tensor& copy = constant_->copies[{device_->name(), dtype_}];
  if (!copy.defined()) {
    const OutsideGraph no_op;
    const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
    copy = moved(converted(tensor_, dtype_), *device_);
  }
  return copy.alias(tensor_.shape());
}

Tensor OnnxValue::compact(const AxisOrder& order) const {
  Tensor tensor = stored();
  require(std::ssize(order) == rank(), "a tensor of shape {} should have {} axes", shape_, order.size());
  if (order == order_) return tensor;
  std::vector<int> axes;
  for (const int axis : order) axes.push_back(stored_axis(axis));
  return std::ranges::is_sorted(without_single_axes(axes, tensor.shape()))
             ? reshape(tensor, in_order(tensor.shape(), axes))
             : permute(tensor, axes);
}

Tensor OnnxValue::dense(const AxisOrder& order) const {
  const Tensor tensor = compact(order);
  require(!constant_ || numel() <= INT32_MAX, "a constant of shape {} would fill the memory", shape_);
  return tensor.numel() == numel() && tensor.shape() == in_order(shape_, order)
             ? tensor
             : expand(tensor, in_order(shape_, order));
}

OnnxValue OnnxValue::with(Tensor compact) const { return OnnxValue(std::move(compact), order_).expanded(shape_); }

OnnxValue OnnxValue::transposed(const std::vector<int>& axes) const {
  require(!is_sequence() && std::ranges::is_permutation(axes, plain_order(rank())), "{} is no order of the axes of {}",
          axes, shape_);
  OnnxValue value = *this;
  value.shape_ = in_order(shape_, axes);
  for (int& axis : value.order_) axis = static_cast<int>(std::ranges::find(axes, axis) - axes.begin());
  return value;
}

// Each run of old axes that makes up a run of new ones must be stored together, and repeat throughout or nowhere.
std::optional<OnnxValue> OnnxValue::reshaped_in_place(const Shape& shape) const {
  const AxisOrder old_axes = without_single_axes(plain_order(rank()), shape_);
  const AxisOrder new_axes = without_single_axes(plain_order(static_cast<int>(shape.size())), shape);
  const AxisOrder stored_axes = without_single_axes(order_, shape_);
  const auto repeats = [&](int axis) { return tensor_.size(stored_axis(axis)) == 1; };
  std::map<int64_t, std::vector<int>> runs;  // by where they are stored
  Shape sizes = shape;
  for (auto old = old_axes.begin(), next = new_axes.begin(); old != old_axes.end();) {
    const int first = *old;
    auto place = std::ranges::find(stored_axes, first);
    std::vector<int>& run = runs[place - stored_axes.begin()];
    int64_t covered = 1;
    for (int64_t taken = 1; run.empty() || covered != taken;) {
      if (covered <= taken) {
        if (place == stored_axes.end() || *place != *old || repeats(*old) != repeats(first)) return std::nullopt;
        ++place;
        covered *= shape_[*old++];
      } else {
        taken *= shape[run.emplace_back(*next++)];
        if (repeats(first)) sizes[run.back()] = 1;
      }
    }
  }
  AxisOrder order;
  for (const auto& [place, run] : runs) order.insert(order.end(), run.begin(), run.end());
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) order.insert(axis == 0 ? order.begin() : std::ranges::find(order, axis - 1) + 1, axis);
  }
  OnnxValue value = *this;
  value.tensor_ = constant_ ? tensor_.alias(in_order(sizes, order)) : reshape(tensor_, in_order(sizes, order));
  value.order_ = order;
  value.shape_ = shape;
  return value;
}

OnnxValue OnnxValue::reshaped(const Shape& shape) const {
  check_size(shape);
  require(!is_sequence() && numel_of(shape) == numel(), "a tensor of shape {} does not fit the shape {}", shape_,
          shape);
  if (shape == shape_) return *this;
  const std::optional<OnnxValue> same = numel() > 0 ? reshaped_in_place(shape) : std::nullopt;
  return same ? *same : reshape(plain(), shape);
}

OnnxValue OnnxValue::with_rank(int rank) const {
  Shape shape = shape_;
  if (rank > this->rank()) shape.insert(shape.begin(), rank - shape.size(), 1);
  return reshaped(shape);
}

OnnxValue OnnxValue::expanded(const Shape& shape) const {
  const std::optional<Shape> both = broadcast_shape(shape_, shape);
  require(both.has_value(), "shapes {} and {} do not broadcast", shape_, shape);
  check_size(*both);
  OnnxValue value = with_rank(static_cast<int>(both->size()));
  value.shape_ = *both;
  return value.numel() == 0 && value.stored_numel() > 0 ? OnnxValue(value.plain()) : value;
}

OnnxValue OnnxValue::sliced(int64_t axis, int64_t begin, int64_t end, int64_t step) const {
  if (begin == 0 && end == size(axis) && step == 1) return *this;
  const int place = stored_axis(axis);
  Shape shape = shape_;
  shape[axis_from(axis)] = ceil_div(end - begin, step);
  const bool repeats = tensor_.size(place) != size(axis);
  OnnxValue value = repeats ? *this : OnnxValue(slice(compact(), place, begin, end, step), order_);
  value.shape_ = shape;
  return value.expanded(shape);
}

OnnxValue OnnxValue::narrowed(DType dtype) const {
  if (dtype_ != DType::kFloat32 || !is_half(dtype)) return *this;
  if (!constant_) return with(cast(tensor_, dtype));
  if (!constant_->fits_half) {
    const Folding folding;
    float largest = 0;
    for (const float each : tensor_.values()) largest = std::max(largest, std::isinf(each) ? 0 : std::abs(each));
    constant_->fits_half = largest == 0 || (largest >= 0x1p-4F && largest <= 1024);
  }
  OnnxValue value = *this;
  if (constant_->fits_half == true) value.dtype_ = dtype;
  return value;
}

void OnnxValue::freeze() {
  if (is_sequence()) {
    std::vector<OnnxValue> frozen = *items_;
    for (OnnxValue& item : frozen) item.freeze();
    *this = sequence(std::move(frozen));
  }
  if (is_sequence() || constant_ || !exists_) return;
  require(numel() <= INT32_MAX, "a constant of shape {} would fill the memory", shape_);
  const auto* bytes = tensor_.data<const char>();
  const int64_t width = size_of(dtype_);
  const bool is_uniform = tensor_.numel() > 0 && std::equal(bytes + width, bytes + tensor_.bytes(), bytes);
  tensor_ = is_uniform && tensor_.numel() > 1 ? copy_of(tensor_.alias(Shape(rank(), 1))) : tensor_.detach();
  tensor_.impl().provenance = {};
  constant_ = std::make_shared<Constant>(is_uniform ? std::optional(tensor_.item()) : std::nullopt);
}

OnnxValue OnnxValue::on(Device device) const {
  OnnxValue value = *this;
  value.device_ = device;
  if (!is_sequence()) return value;
  std::vector<OnnxValue> moved_items = *items_;
  for (OnnxValue& item : moved_items) item = item.on(device);
  return sequence(std::move(moved_items));
}

OnnxValue OnnxValue::on_host() const {
  OnnxValue value = *this;
  value.device_.reset();
  return value;
}

std::optional<float> OnnxValue::number() const { return constant_ ? constant_->number : std::nullopt; }

bool OnnxValue::is_causal_mask() const {
  if (!constant_ || rank() < 2 || size(-1) != size(-2) || size(-1) < 2) return false;
  if (!constant_->is_causal) {
    const Folding folding;
    const Tensor mask = on_host().compact(plain_order(rank()));
    const int64_t side = size(-1);
    const bool is_bool = dtype_ == DType::kBool;
    bool holds = mask.size(-1) == side && mask.size(-2) == side;
    for (int64_t i = 0; const float value : holds ? mask.values() : std::vector<float>()) {
      const bool is_seen = i % side <= i / side % side;
      holds = holds && value == (is_bool ? (is_seen ? 1.0F : 0.0F) : is_seen ? 0.0F : -INFINITY);
      ++i;
    }
    constant_->is_causal = holds;
  }
  return *constant_->is_causal;
}

Shape OnnxValue::integers() const {
  if (!constant_) return plain().integers();
  const Folding folding;
  return on_host().plain().integers();
}

std::vector<float> OnnxValue::reals() const {
  if (!constant_) return plain().values();
  const Folding folding;
  return on_host().plain().values();
}

}  // namespace mezzo
