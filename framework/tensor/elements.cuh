#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "mezzo/framework/runtime/device/launch.cuh"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Eight halves make one 16-byte access.
inline constexpr int kPackSize = 8;

template <int N>
using Int = std::integral_constant<int, N>;

// N neighbouring elements, which move between memory and registers as whole words.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }
};

template <int N>
using Floats = Pack<float, N>;

template <size_t kBytes>
using Word = std::conditional_t<
    kBytes == 16, uint4,
    std::conditional_t<kBytes == 8, uint2,
                       std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>>>;

// Left to itself, the compiler copies a struct of halves one half at a time.
template <class P>
__device__ __forceinline__ void copy_words(P* to, const P* from) {
  using W = Word<alignof(P)>;
#pragma unroll
  for (size_t i = 0; i < sizeof(P) / sizeof(W); ++i) reinterpret_cast<W*>(to)[i] = reinterpret_cast<const W*>(from)[i];
}

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* address) {
  Pack<T, N> pack;
  copy_words(&pack, reinterpret_cast<const Pack<T, N>*>(address));
  return pack;
}

// One word, for use before await_inputs(), when L1 may still hold what lay there earlier.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack_early(const T* address) {
  using Whole = Word<N * sizeof(T)>;
  Pack<T, N> pack;
  reinterpret_cast<Whole&>(pack) = __ldcg(reinterpret_cast<const Whole*>(address));
  return pack;
}

template <class T, int N>
__device__ __forceinline__ void store_pack(T* address, const Pack<T, N>& pack) {
  copy_words(reinterpret_cast<Pack<T, N>*>(address), &pack);
}

// For memory that is not read again soon: L2 drops it first, and so keeps what the next kernel needs.
template <class P>
__device__ __forceinline__ void stream_out(void* to, const P& pack) {
#pragma unroll
  for (size_t i = 0; i < sizeof(P) / sizeof(uint4); ++i)
    __stcs(static_cast<uint4*>(to) + i, reinterpret_cast<const uint4*>(&pack)[i]);
}
__device__ __forceinline__ uint4 stream_in(const uint4* from) { return __ldcs(from); }

// Starts bringing a cache line into L2.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class T, int N>
__device__ __forceinline__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = static_cast<float>(pack[i]);
  return values;
}

// Rounds to nearest even; halves go two to an instruction.
template <class T, int N>
__device__ __forceinline__ Pack<T, N> narrow(const Floats<N>& values) {
  Pack<T, N> pack;
  if constexpr (std::is_same_v<T, __half> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) reinterpret_cast<__half2&>(pack[i]) = __floats2half2_rn(values[i], values[i + 1]);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      reinterpret_cast<__nv_bfloat162&>(pack[i]) = __floats2bfloat162_rn(values[i], values[i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) pack[i] = static_cast<T>(values[i]);
  }
  return pack;
}

template <int N>
__device__ __forceinline__ bool are_finite(const Floats<N>& values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum = fmaf(values[i], 0, sum);
  return sum == 0;
}

// A pack as it was loaded. Halves fill only `low`.
struct RawPack {
  uint4 low;
  uint4 high;
};

// A GPU tensor seen as floats, whatever its type. The branch on the type is the same for all threads, so simple
// kernels lose nothing by it and need not be templates.
class DeviceElements {
 public:
  DeviceElements() = default;
  // Of an undefined tensor, this is false.
  explicit DeviceElements(const Tensor& tensor)
      : data_(tensor.defined() ? tensor.data() : nullptr),
        dtype_(tensor.defined() ? tensor.dtype() : DType::kFloat32) {}
  // For rounded() alone.
  explicit DeviceElements(DType dtype) : dtype_(dtype) {}
  __device__ explicit operator bool() const { return data_ != nullptr; }

  // load() of a floating-point tensor in two steps, so that a thread can have several in flight.
  template <bool kStreams = false>
  __device__ __forceinline__ void fetch(RawPack& raw, int64_t offset) const {
    const bool is_wide = dtype_ == DType::kFloat32;
    const auto* words = reinterpret_cast<const uint4*>(static_cast<const char*>(data_) + offset * (is_wide ? 4 : 2));
    raw.low = kStreams ? stream_in(words) : words[0];
    if (is_wide) raw.high = kStreams ? stream_in(words + 1) : words[1];
  }
  __device__ __forceinline__ Floats<kPackSize> unpack(const RawPack& raw) const {
    if (dtype_ == DType::kFloat16) return widen(load_pack<kPackSize>(reinterpret_cast<const __half*>(&raw.low)));
    if (dtype_ == DType::kBFloat16)
      return widen(load_pack<kPackSize>(reinterpret_cast<const __nv_bfloat16*>(&raw.low)));
    return load_pack<kPackSize>(reinterpret_cast<const float*>(&raw));
  }
  // store() for a floating-point tensor, if there is one. Returns rounded().
  template <bool kStreams = false>
  __device__ __forceinline__ Floats<kPackSize> put(int64_t offset, const Floats<kPackSize>& values) const {
    const auto as = [&]<class T>(T* data) {
      const Pack<T, kPackSize> pack = narrow<T>(values);
      if (data != nullptr) kStreams ? stream_out(data + offset, pack) : store_pack(data + offset, pack);
      return widen(pack);
    };
    if (dtype_ == DType::kFloat16) return as(static_cast<__half*>(data_));
    return dtype_ == DType::kBFloat16 ? as(static_cast<__nv_bfloat16*>(data_)) : as(static_cast<float*>(data_));
  }

  // `offset` is a multiple of N.
  template <int N>
  __device__ __forceinline__ Floats<N> load(int64_t offset) const {
    Floats<N> values;
    with_type([&](auto* data) { values = widen(load_pack<N>(data + offset)); });
    return values;
  }
  template <int N>
  __device__ __forceinline__ void store(int64_t offset, const Floats<N>& values) const {
    with_type([&]<class T>(T* data) { store_pack(data + offset, narrow<T>(values)); });
  }
  // The values that storing and loading would give.
  template <int N>
  __device__ __forceinline__ Floats<N> rounded(Floats<N> values) const {
    with_type([&]<class T>(T*) { values = widen(narrow<T>(values)); });
    return values;
  }

  __device__ float get(int64_t offset) const { return load<1>(offset)[0]; }
  __device__ void set(int64_t offset, float value) const { store<1>(offset, {value}); }

  // Calls work(typed pointer). Loads within one call are in flight together.
  template <class Work>
  __device__ __forceinline__ void with_type(Work work) const {
    switch (dtype_) {
      case DType::kFloat32:
        return work(static_cast<float*>(data_));
      case DType::kFloat16:
        return work(static_cast<__half*>(data_));
      case DType::kBFloat16:
        return work(static_cast<__nv_bfloat16*>(data_));
      case DType::kInt32:
        return work(static_cast<int32_t*>(data_));
      default:
        return work(static_cast<uint8_t*>(data_));
    }
  }

 private:
  void* data_ = nullptr;
  DType dtype_ = DType::kFloat32;
};

inline Grid grid_for_packs(int64_t elements) { return grid_for(ceil_div(elements, kPackSize)); }

// Calls work(Int<kPackSize>, offset) for each whole pack, and work(Int<1>, offset) for each element left over.
template <class Work>
__device__ __forceinline__ void for_each_pack(int64_t elements, Work work) {
  for_each_index(ceil_div(elements, kPackSize), [&](int64_t pack) {
    const int64_t offset = pack * kPackSize;
    if (offset + kPackSize <= elements) return work(Int<kPackSize>{}, offset);
#pragma unroll 1
    for (int64_t i = offset; i < elements; ++i) work(Int<1>{}, i);
  });
}

// Calls work(T{}) with the CUDA type of FP16 or BF16.
template <class Work>
void with_half_type(DType dtype, Work work) {
  return dtype == DType::kFloat16 ? work(__half{}) : work(__nv_bfloat16{});
}

// The same, or with float.
template <class Work>
void with_float_type(DType dtype, Work work) {
  return dtype == DType::kFloat32 ? work(float{}) : with_half_type(dtype, work);
}

// Calls work(T{}, Int<N>{}) with the CUDA type of an image, and the widest pack that its channels divide into.
template <class Work>
void with_channel_packs(const Tensor& image, Work work) {
  const auto with_type = [&](auto type) {
    return image.size(-1) % kPackSize == 0 ? work(type, Int<kPackSize>{}) : work(type, Int<1>{});
  };
  with_float_type(image.dtype(), with_type);
}

template <class T>
T* data_or_null(const Tensor& tensor) {
  return tensor.defined() ? tensor.data<T>() : nullptr;
}

}  // namespace mezzo
