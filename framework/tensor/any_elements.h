#pragma once

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <Eigen/Core>
#endif

#include <type_traits>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// A tensor of any type for a pass, one element at a time: as float, or exactly as int64_t.
class AnyElements {
 public:
  explicit AnyElements(const Tensor& tensor) : data_(tensor.data()), dtype_(tensor.dtype()) {}

  constexpr bool is_floating() const { return mezzo::is_floating(dtype_); }

  template <class T>
  MEZZO_PORTABLE T get(int64_t i) const {
    switch (dtype_) {
      case DType::kFloat32:
        return as<T>(static_cast<const float*>(data_)[i]);
      case DType::kFloat16:
        return as<T>(static_cast<float>(static_cast<const Half*>(data_)[i]));
      case DType::kBFloat16:
        return as<T>(static_cast<float>(static_cast<const Brain*>(data_)[i]));
      case DType::kInt32:
        return static_cast<T>(static_cast<const int32_t*>(data_)[i]);
      case DType::kInt64:
        return static_cast<T>(static_cast<const int64_t*>(data_)[i]);
      default:
        return static_cast<T>(static_cast<const uint8_t*>(data_)[i]);
    }
  }

  template <class T>
  MEZZO_PORTABLE void set(int64_t i, T value) const {
    switch (dtype_) {
      case DType::kFloat32:
        return put(i, static_cast<float>(value));
      case DType::kFloat16:
        return put(i, Half(static_cast<float>(value)));
      case DType::kBFloat16:
        return put(i, Brain(static_cast<float>(value)));
      case DType::kInt32:
        return put(i, static_cast<int32_t>(as<int64_t>(value)));
      case DType::kInt64:
        return put(i, as<int64_t>(value));
      case DType::kUInt8:
        return put(i, static_cast<uint8_t>(as<int64_t>(value)));
      default:
        return put(i, static_cast<uint8_t>(value != 0));
    }
  }

  MEZZO_PORTABLE void copy(int64_t i, const AnyElements& from, int64_t source) const {
    from.is_floating() ? set(i, from.get<float>(source)) : set(i, from.get<int64_t>(source));
  }

 private:
#ifdef __CUDACC__
  using Half = __half;
  using Brain = __nv_bfloat16;
#else
  using Half = Eigen::half;
  using Brain = Eigen::bfloat16;
#endif

  // A float that no integer holds saturates, and NaN gives 0.
  template <class To, class From>
  MEZZO_PORTABLE static To as(From value) {
    if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
      if (!(fabsf(value) < 0x1p63F)) return value > 0 ? INT64_MAX : value < 0 ? INT64_MIN : 0;
    }
    return static_cast<To>(value);
  }

  template <class T>
  MEZZO_PORTABLE void put(int64_t i, T value) const {
    static_cast<T*>(data_)[i] = value;
  }

  void* data_;
  DType dtype_;
};

// The kernels that work in floats know neither.
constexpr bool needs_any_elements(DType dtype) { return dtype == DType::kInt64 || dtype == DType::kBool; }

struct ConvertPass {
  MEZZO_PORTABLE void at(int64_t i) const { to.copy(i, from, i); }

  AnyElements from;
  AnyElements to;
  int64_t size;
};

// Element i is first + i * step.
template <class T>
struct RangePass {
  MEZZO_PORTABLE void at(int64_t i) const { out.set(i, first + static_cast<T>(i) * step); }

  T first;
  T step;
  AnyElements out;
  int64_t size;
};

}  // namespace mezzo
