// activation(gate) * up and its gradients on one pack, for every kernel that takes part of it in.

#pragma once

#include "mezzo/ops/elementwise/epilogue.cuh"

namespace mezzo {

// Products of halves go two to an instruction. FP32 holds them exactly, so rounding through it would give the same.
template <class T>
class GatedPack {
  using Halves = Pack<T, kPackSize>;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

 public:
  template <class Function>
  __device__ __forceinline__ GatedPack(const uint4& x, const uint4& up, Function function) : x_(x), up_(up) {
    Eight values = widen(halves_of(x));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) derivatives_[i] = function(values[i]);
    activated_ = narrow<T>(values);
    result = times(activated_, up);
  }

  // An inf in x or up shows in the result, unless a ReLU hides it.
  __device__ __forceinline__ bool overflows() const {
    Pair taint{};
#pragma unroll
    for (int i = 0; i < kPackSize / 2; ++i)
      taint = __hfma2(pair_of(x_, i), Pair{}, __hfma2(pair_of(result, i), Pair{}, taint));
    return !__hbeq2(taint, Pair{});
  }

  __device__ __forceinline__ Halves of_gate(const uint4& dy) const {
    Eight values = widen(times(dy, up_));
#pragma unroll
    for (int i = 0; i < kPackSize; ++i) values[i] *= derivatives_[i];
    return narrow<T>(values);
  }
  __device__ __forceinline__ Halves of_up(const uint4& dy) const { return times(dy, activated_); }

  Halves result;

 private:
  __device__ __forceinline__ static const Halves& halves_of(const uint4& words) {
    return reinterpret_cast<const Halves&>(words);
  }
  template <class Words>
  __device__ __forceinline__ static Pair pair_of(const Words& words, int i) {
    return reinterpret_cast<const Pair*>(&words)[i];
  }
  template <class A, class B>
  __device__ __forceinline__ static Halves times(const A& a, const B& b) {
    Halves product;
#pragma unroll
    for (int i = 0; i < kPackSize / 2; ++i)
      reinterpret_cast<Pair*>(&product)[i] = __hmul2_rn(pair_of(a, i), pair_of(b, i));
    return product;
  }

  uint4 x_;
  uint4 up_;
  Eight derivatives_;
  Halves activated_;
};

}  // namespace mezzo
