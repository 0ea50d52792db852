#include "mezzo/framework/tensor/elements.h"

#include <Eigen/Core>
#include <algorithm>

namespace mezzo {
namespace {

// Arrays of a fixed size stay in registers, and Eigen does not stop to align them.
constexpr size_t kLanes = 16;
template <class T>
using Lanes = Eigen::Array<T, kLanes, 1>;

template <class Through, class From, class To>
void convert(const From* from, To* to, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Lanes<Through> between = Lanes<From>::Map(from + i).template cast<Through>();
    Lanes<To>::Map(to + i) = between.template cast<To>();
  }
  for (; i < count; ++i) to[i] = static_cast<To>(static_cast<Through>(from[i]));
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
    case DType::kInt64:
      return work(static_cast<int64_t*>(data));
    case DType::kUInt8:
    case DType::kBool:
      return work(static_cast<uint8_t*>(data));
  }
}

}  // namespace

Elements::Elements(const Tensor& tensor) {
  if (!tensor.defined()) return;
  data_ = tensor.data();
  count_ = tensor.numel();
  dtype_ = tensor.dtype();
}

void Elements::read(int64_t offset, std::span<float> into) const {
  with_type(dtype_, data_, [&](auto* data) { convert<float>(data + offset, into.data(), into.size()); });
}

std::vector<float> Elements::read(int64_t offset, int64_t count) const {
  std::vector<float> values(count);
  read(offset, values);
  return values;
}

void Elements::gather(int64_t offset, int64_t step, std::span<float> into) const {
  if (step == 1) return read(offset, into);
  with_type(dtype_, data_, [&](auto* data) {
    if (step == 0) return void(std::ranges::fill(into, static_cast<float>(data[offset])));
    for (int64_t i = 0; i < std::ssize(into); ++i) into[i] = static_cast<float>(data[offset + i * step]);
  });
}

void Elements::write(int64_t offset, std::span<const float> from) const {
  with_type(dtype_, data_, [&](auto* data) { convert<float>(from.data(), data + offset, from.size()); });
}

void Elements::prefetch(int64_t offset, int64_t count) const {
  constexpr int64_t kCacheLine = 64;
  constexpr int kSecondLevel = 2;
  with_type(dtype_, data_, [&]<class T>(T* data) {
    for (int64_t at = offset; at < std::min(offset + count, count_); at += kCacheLine / sizeof(T))
      __builtin_prefetch(data + at, 0, kSecondLevel);
  });
}

void Elements::round(std::span<float> values) const {
  with_type(dtype_, data_, [&]<class T>(T*) { convert<T>(values.data(), values.data(), values.size()); });
}

// Eigen adds in vectors, which the compiler may not do by itself.
bool are_finite(std::span<const float> values) {
  return (Eigen::ArrayXf::Map(values.data(), std::ssize(values)) * 0).sum() == 0;
}

}  // namespace mezzo
