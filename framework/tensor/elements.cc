#include "mezzo/framework/tensor/elements.h"

#include <Eigen/Core>

namespace mezzo {
namespace {

template <class T>
auto array_at(T* data, size_t count) {
  using Array = Eigen::Array<std::remove_const_t<T>, Eigen::Dynamic, 1>;
  return Eigen::Map<std::conditional_t<std::is_const_v<T>, const Array, Array>>(data, static_cast<Eigen::Index>(count));
}

// Calls work(pointer) with `data` in its real type.
template <class Work>
void with_type(DType dtype, void* data, Work work) {
  switch (dtype) {
    case DType::kFloat32:
      return work(static_cast<float*>(data));
    case DType::kFloat16:
      return work(static_cast<Eigen::half*>(data));
    case DType::kBFloat16:
      return work(static_cast<Eigen::bfloat16*>(data));
    case DType::kInt32:
      return work(static_cast<int32_t*>(data));
    case DType::kUInt8:
      return work(static_cast<uint8_t*>(data));
  }
}

}  // namespace

Elements::Elements(const Tensor& tensor) {
  if (!tensor.defined()) return;
  data_ = tensor.data();
  dtype_ = tensor.dtype();
}

void Elements::read(int64_t offset, std::span<float> into) const {
  with_type(dtype_, data_, [&](auto* data) {
    array_at(into.data(), into.size()) = array_at(data + offset, into.size()).template cast<float>();
  });
}

std::vector<float> Elements::read(int64_t offset, int64_t count) const {
  std::vector<float> values(count);
  read(offset, values);
  return values;
}

void Elements::write(int64_t offset, std::span<const float> from) const {
  with_type(dtype_, data_, [&]<class T>(T* data) {
    array_at(data + offset, from.size()) = array_at(from.data(), from.size()).template cast<T>();
  });
}

void Elements::round(std::span<float> values) const {
  with_type(dtype_, data_, [&]<class T>(T*) {
    const auto stored = array_at(values.data(), values.size()).template cast<T>().eval();
    array_at(values.data(), values.size()) = stored.template cast<float>();
  });
}

// Eigen adds in vectors, which the compiler may not do by itself.
bool are_finite(std::span<const float> values) { return (array_at(values.data(), values.size()) * 0).sum() == 0; }

}  // namespace mezzo
