#pragma once

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#include "mezzo/framework/runtime/device/device.h"
#include "mezzo/framework/tensor/dtype.h"

namespace mezzo {

using Shape = std::vector<int64_t>;
// A setting for height and width; one number sets both.
struct Size2 {
  constexpr Size2(int64_t both) : height(both), width(both) {}
  constexpr Size2(int64_t of_height, int64_t of_width) : height(of_height), width(of_width) {}

  int64_t height;
  int64_t width;
};

struct TensorImpl;

// A handle to a contiguous array; copies of the handle share it. Images are [batch, height, width, channels].
// A size may be 0. view(), clone() and to() pass a gradient on; a write in place does not.
class Tensor {
 public:
  // No tensor at all, for optional arguments.
  Tensor() = default;
  explicit Tensor(std::shared_ptr<TensorImpl> impl) : impl_(std::move(impl)) {}

  static Tensor empty(Shape shape, DType dtype = DType::kFloat32, Device device = {});
  static Tensor zeros(Shape shape, DType dtype = DType::kFloat32, Device device = {});
  static Tensor full(Shape shape, float value, DType dtype = DType::kFloat32, Device device = {});
  static Tensor from_values(const std::vector<float>& values, Shape shape, DType dtype = DType::kFloat32,
                            Device device = {});
  static Tensor from_integers(const std::vector<int64_t>& values, Shape shape, DType dtype = DType::kInt64,
                              Device device = {});
  // A vector of int32.
  static Tensor from_labels(const std::vector<int32_t>& labels, Device device = {});
  // The caller's memory, with no copy: row-major, and on a GPU aligned to 16 bytes. It must last until the work that
  // uses it is done. `owner` is held until then.
  static Tensor wrap(void* memory, Shape shape, DType dtype = DType::kFloat32, Device device = {},
                     std::shared_ptr<void> owner = nullptr);

  bool defined() const { return impl_ != nullptr; }
  const Shape& shape() const;
  int rank() const { return static_cast<int>(shape().size()); }
  // A negative axis counts from the last.
  int64_t size(int axis) const;
  int64_t numel() const;
  int64_t bytes() const { return numel() * size_of(dtype()); }
  DType dtype() const;
  Device device() const;

  // The first element, in the device's memory. On a GPU it is aligned to 16 bytes.
  // A parameter whose address is taken is cast afresh at every use from then on, unless T is const.
  template <class T = void>
  T* data() const {
    return static_cast<T*>(address(!std::is_const_v<T>));
  }

  // The same memory, outside autograd.
  Tensor detach() const { return alias(shape()); }
  // The same memory from element `offset` on, which must lie on a multiple of 16 bytes.
  Tensor view(const Shape& sizes, int64_t offset = 0) const;
  Tensor clone() const;
  // A copy on that device or in that type; the same memory if it is so already.
  Tensor to(Device device) const;
  Tensor to(DType dtype) const;

  // These wait for the device.
  std::vector<float> values() const;
  std::vector<int64_t> integers() const;
  float item() const;
  void read_bytes(void* host) const;

  // In place. A parameter's low-precision copy follows, through whichever handle or view it is changed. A write into
  // the result of slice(), select(), permute() or transpose() also reaches the tensor that it was taken from.
  void fill(float value) const;
  void copy_from(const Tensor& source) const;
  void write_bytes(const void* host) const;

  // Not part of the API. Throws InvalidInput if there is no tensor.
  TensorImpl& impl() const;
  // Not part of the API: view(), outside autograd.
  Tensor alias(Shape shape, int64_t offset = 0) const;

 private:
  void* address(bool may_write) const;

  std::shared_ptr<TensorImpl> impl_;
};

// An uninitialised tensor with the other's shape, type and device.
inline Tensor empty_like(const Tensor& other) { return Tensor::empty(other.shape(), other.dtype(), other.device()); }

}  // namespace mezzo
