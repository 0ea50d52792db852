#pragma once

#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {

// Where a pack lies in a contiguous tensor.
struct PackPlace {
  // NOLINTNEXTLINE(google-explicit-constructor): most kernels want only the offset
  __device__ __forceinline__ operator int64_t() const { return offset; }

  int64_t offset;
  int row;
};

// A pack as words, or the compiler would wait for each load to take it apart.
template <class T, int N>
struct Fetched {
  using Word = std::conditional_t<N * sizeof(T) == 2, uint16_t, uint32_t>;
  static constexpr int kWords = N * sizeof(T) / sizeof(Word);

  __device__ __forceinline__ void load(const T* address) {
    words = load_pack<kWords>(reinterpret_cast<const Word*>(address));
  }
  // Halves may be loaded before await_inputs().
  __device__ __forceinline__ void load_early(const T* address) {
    if constexpr (sizeof(T) == 2) {
      words = load_pack_early<kWords>(reinterpret_cast<const Word*>(address));
    } else {
      load(address);
    }
  }
  __device__ __forceinline__ Pack<T, N> pack() const { return load_pack<N>(reinterpret_cast<const T*>(&words)); }

  Pack<Word, kWords> words;
};

}  // namespace mezzo
