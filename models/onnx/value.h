#pragma once

#include <map>
#include <memory>
#include <optional>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// For each stored axis, the file's axis that it is.
using AxisOrder = std::vector<int>;

AxisOrder plain_order(int rank);
// Those axes go to the end, in that order.
AxisOrder with_last(AxisOrder order, const std::vector<int>& axes);
inline AxisOrder channels_last(int rank) { return with_last(plain_order(rank), {1}); }

// Within its scope, ops compute constants on the host. No step, profile or blame sees them.
class [[nodiscard]] Folding {
 public:
  static constexpr int64_t kMostElements = 1 << 27;

 private:
  OutsideGraph no_graph_;
  OpInterior interior_;
  Scoped<bool> may_read_{thread_context().capturing, false};
  Scoped<ModelState*> no_model_{thread_context().model, nullptr};
  Scoped<WorkWatcher*> unwatched_{thread_context().watcher, nullptr};
  Scoped<int64_t> limit_{thread_context().most_elements, kMostElements};
  ExecutionScope at_once_{{.fuse = false}};
  OverflowScope overflows_{Device::cpu()};
};

// A value of an ONNX graph. Transposes and broadcasts are bookkeeping, so an image stays channels-last from one
// convolution to the next, and a constant of one number takes one element.
class OnnxValue {
 public:
  OnnxValue() = default;
  OnnxValue(const Tensor& tensor) : OnnxValue(tensor, plain_order(tensor.rank())) {}
  OnnxValue(Tensor tensor, AxisOrder order);
  static OnnxValue sequence(std::vector<OnnxValue> items);

  // It has been computed, though its tensor may be gone.
  bool exists() const { return exists_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t size(int64_t axis) const { return shape_[axis_from(axis)]; }
  int64_t numel() const;
  DType dtype() const { return dtype_; }
  // From 0. Throws InvalidInput if it has no such axis.
  int axis_from(int64_t axis) const;
  const AxisOrder& order() const { return order_; }
  int stored_axis(int64_t axis) const;
  int64_t stored_numel() const { return tensor_.numel(); }
  // One of its own, which is neither released nor a constant.
  bool has_tensor() const { return tensor_.defined() && !constant_; }
  bool is_sequence() const { return items_ != nullptr; }
  const std::vector<OnnxValue>& items() const;

  // With a size of 1 along the axes that only repeat.
  Tensor compact(const AxisOrder& order) const;
  Tensor compact() const { return compact(order_); }
  Tensor dense(const AxisOrder& order) const;
  Tensor dense() const { return dense(order_); }
  Tensor plain() const { return dense(plain_order(rank())); }

  // The same axes around other elements, as compact() has them.
  OnnxValue with(Tensor compact) const;
  OnnxValue transposed(const std::vector<int>& axes) const;
  OnnxValue reshaped(const Shape& shape) const;
  OnnxValue expanded(const Shape& shape) const;
  OnnxValue with_rank(int rank) const;
  OnnxValue sliced(int64_t axis, int64_t begin, int64_t end, int64_t step = 1) const;
  // As a weight or a constant meets an activation of that type. A constant that it would spoil stays as it is.
  OnnxValue narrowed(DType dtype) const;
  // Keeps its shape and type.
  void release() { tensor_ = {}, constant_ = nullptr, items_ = nullptr; }

  // Makes it a constant, which lies on the host.
  void freeze();
  bool is_constant() const { return constant_ != nullptr; }
  // From here on, a constant gives ops its copy on that device.
  OnnxValue on(Device device) const;
  // If it is a constant that has one value throughout.
  std::optional<float> number() const;
  // Whether it is a constant square mask, of bool or to be added, that hides just the later keys.
  bool is_causal_mask() const;
  // Unless it is a constant, these wait for the device.
  Shape integers() const;
  std::vector<float> reals() const;

 private:
  struct Constant {
    std::optional<float> number;
    std::optional<bool> fits_half;
    std::optional<bool> is_causal;
    std::map<std::pair<std::string, DType>, Tensor> copies;
  };

  Tensor stored() const;
  OnnxValue on_host() const;
  std::optional<OnnxValue> reshaped_in_place(const Shape& shape) const;

  Tensor tensor_;
  AxisOrder order_;
  Shape shape_;
  DType dtype_ = DType::kFloat32;
  bool exists_ = false;
  std::shared_ptr<Constant> constant_;
  std::optional<Device> device_;
  std::shared_ptr<const std::vector<OnnxValue>> items_;
};

}  // namespace mezzo
