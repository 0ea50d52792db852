// What generated kernels are made of. NVRTC compiles this, with no header but those that compiler_cuda.cc holds.

#pragma once

#include "mezzo/framework/graph/schedule.h"
#include "mezzo/framework/kernels/activations.cuh"
#include "mezzo/framework/runtime/device/block.cuh"

#define MEZZO_INLINE __device__ __forceinline__
#define MEZZO_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace mezzo {

struct Fp32 {
  static constexpr bool kIsFp16 = false;
  static constexpr int kBytes = 4;
};

struct Fp16 {
  static constexpr bool kIsFp16 = true;
  static constexpr int kBytes = 2;
  static MEZZO_INLINE float widen(uint32_t word, int half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(word >> 16 * half)));
    return value;
  }
  static MEZZO_INLINE uint32_t narrow(float low, float high) {
    uint32_t word;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
#else
    asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(word)
        : "f"(low), "f"(high));
#endif
    return word;
  }
};

struct Bf16 {
  static constexpr bool kIsFp16 = false;
  static constexpr int kBytes = 2;
  static MEZZO_INLINE float widen(uint32_t word, int half) {
    return __uint_as_float(half == 0 ? word << 16 : word & 0xFFFF0000U);
  }
  static MEZZO_INLINE uint32_t narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
    uint32_t word;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    return word;
#else
    const auto nearest_even = [](float x) {
      const uint32_t bits = __float_as_uint(x);
      return x != x ? 0x7FFFU : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return nearest_even(low) | nearest_even(high) << 16;
#endif
  }
};

template <int N>
struct Lanes {
  float at[N];
};

// N elements as they are stored. Every value is kept so, which rounds it where the op by itself would.
template <class T, int N>
struct Words {
  static constexpr int kBytes = N * T::kBytes;
  static constexpr int kWords = (kBytes + 3) / 4;

  MEZZO_INLINE operator Lanes<N>() const {
    Lanes<N> lanes;
    MEZZO_EACH(i, N) {
      if constexpr (T::kBytes == 4) {
        lanes.at[i] = __uint_as_float(at[i]);
      } else {
        lanes.at[i] = T::widen(at[i / 2], i % 2);
      }
    }
    return lanes;
  }

  uint32_t at[kWords];
};

template <class T, int N>
MEZZO_INLINE Words<T, N> narrow(const Lanes<N>& lanes) {
  Words<T, N> words;
  MEZZO_EACH(i, words.kWords) {
    if constexpr (T::kBytes == 4) {
      words.at[i] = __float_as_uint(lanes.at[i]);
    } else {
      words.at[i] = T::narrow(lanes.at[2 * i], lanes.at[N == 1 ? 0 : 2 * i + 1]);
    }
  }
  return words;
}

template <int N>
MEZZO_INLINE Lanes<N> constant(float value) {
  Lanes<N> lanes;
  MEZZO_EACH(i, N) lanes.at[i] = value;
  return lanes;
}

template <class T, int N>
MEZZO_INLINE Words<T, N> load(const char* tensor, int place) {
  const char* from = tensor + int64_t{place} * T::kBytes;
  Words<T, N> words;
  if constexpr (words.kBytes == 2) {
    words.at[0] = *reinterpret_cast<const uint16_t*>(from);
  } else if constexpr (words.kBytes == 4) {
    words.at[0] = *reinterpret_cast<const uint32_t*>(from);
  } else if constexpr (words.kBytes == 8) {
    const uint2 two = *reinterpret_cast<const uint2*>(from);
    words = {{two.x, two.y}};
  } else {
    MEZZO_EACH(i, words.kWords / 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i];
      words.at[4 * i] = four.x, words.at[4 * i + 1] = four.y, words.at[4 * i + 2] = four.z,
                   words.at[4 * i + 3] = four.w;
    }
  }
  return words;
}

// One element into every lane.
template <class T, int N>
MEZZO_INLINE Words<T, N> load_one(const char* tensor, int place) {
  const uint32_t bits = load<T, 1>(tensor, place).at[0];
  Words<T, N> words;
  MEZZO_EACH(i, words.kWords) words.at[i] = T::kBytes == 4 ? bits : bits * 0x10001U;
  return words;
}

// Both lanes of each pair get one element: the next one or, with a step of 2, the even or odd one of its own pair.
template <class T, int N, int kStep, int kOdd>
MEZZO_INLINE Words<T, N> load_for_pairs(const char* tensor, int place) {
  const auto given = load<T, N / 2 * kStep>(tensor, place - kOdd);
  Words<T, N> words;
  MEZZO_EACH(i, words.kWords) {
    const int element = (T::kBytes == 4 ? i / 2 : i) * kStep + kOdd;
    words.at[i] =
        T::kBytes == 4 ? given.at[element] : __byte_perm(given.at[element / 2], 0, element % 2 == 0 ? 0x1010 : 0x3232);
  }
  return words;
}

// With the even or the odd lanes of `part`.
template <int kOdd, class T, int N>
MEZZO_INLINE Words<T, N> with_every_other(Words<T, N> words, const Words<T, N>& part) {
  MEZZO_EACH(i, words.kWords) {
    if (T::kBytes == 2) words.at[i] = __byte_perm(words.at[i], part.at[i], kOdd ? 0x7610 : 0x3254);
    if (T::kBytes == 4 && i % 2 == kOdd) words.at[i] = part.at[i];
  }
  return words;
}

template <class T, int N>
MEZZO_INLINE void store(char* tensor, int place, const Words<T, N>& words) {
  char* to = tensor + int64_t{place} * T::kBytes;
  if constexpr (Words<T, N>::kBytes == 2) {
    *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(words.at[0]);
  } else if constexpr (Words<T, N>::kBytes == 4) {
    *reinterpret_cast<uint32_t*>(to) = words.at[0];
  } else if constexpr (Words<T, N>::kBytes == 8) {
    *reinterpret_cast<uint2*>(to) = {words.at[0], words.at[1]};
  } else {
    MEZZO_EACH(i, (Words<T, N>::kWords / 4)) {
      reinterpret_cast<uint4*>(to)[i] = {words.at[4 * i], words.at[4 * i + 1], words.at[4 * i + 2],
                                         words.at[4 * i + 3]};
    }
  }
}

template <int N, bool kIsUniform>
MEZZO_INLINE Lanes<N> draw(uint64_t key, float probability, uint32_t place) {
  const DropRule rule{probability, 1};
  if constexpr (kIsUniform) {
    return constant<N>(rule.factor(key, place));
  } else {
    Lanes<N> lanes;
    rule.factors(key, place, lanes.at);
    return lanes;
  }
}

// It does not go through MapRule::at(), as inlining all three rules would take the compiler twice as long.
template <class T, int N, Op kOp, MapResult kResult>
MEZZO_INLINE Words<T, N> apply(Lanes<N> a, const Lanes<N>& b, Lanes<N> third, float c) {
  constexpr bool kIsQuick = T::kBytes == 2 && (kOp == Op::kGelu || kOp == Op::kGeluTanh || kOp == Op::kSilu ||
                                               kOp == Op::kSigmoid || kOp == Op::kTanh);
  MEZZO_EACH(i, N) {
    if constexpr (kIsQuick) {
      const float derivative = activate_in_place<kOp>(a.at[i]);
      third.at[i] = kResult == MapResult::kValue ? a.at[i] : third.at[i] * derivative;
    } else if constexpr (kResult == MapResult::kValue) {
      third.at[i] = value_of(kOp, a.at[i], b.at[i], third.at[i]);
    } else if constexpr (kResult == MapResult::kGradientOfA) {
      third.at[i] = gradient_of_a(kOp, a.at[i], b.at[i], c, third.at[i]);
    } else {
      third.at[i] = gradient_of_b(kOp, a.at[i], b.at[i], third.at[i]);
    }
  }
  return narrow<T>(third);
}

// A sum, difference or product of halves, two to an instruction. FP32 has over twice their bits, so rounding through it
// would give the same.
template <class T, int N, Op kOp>
MEZZO_INLINE Words<T, N> apply_to_pairs(Words<T, N> a, const Words<T, N>& b) {
#define MEZZO_PAIRS(type)                                                                        \
  MEZZO_EACH(i, a.kWords) {                                                                      \
    if (kOp == Op::kAdd) asm("add.rn." type " %0, %0, %1;" : "+r"(a.at[i]) : "r"(b.at[i]));      \
    if (kOp == Op::kSubtract) asm("sub.rn." type " %0, %0, %1;" : "+r"(a.at[i]) : "r"(b.at[i])); \
    if (kOp == Op::kMultiply) asm("mul.rn." type " %0, %0, %1;" : "+r"(a.at[i]) : "r"(b.at[i])); \
  }
  if constexpr (T::kIsFp16) {
    MEZZO_PAIRS("f16x2")
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    MEZZO_PAIRS("bf16x2")
  } else {
    a = apply<T, N, kOp, MapResult::kValue>(a, b, a, 0);
  }
#undef MEZZO_PAIRS
  return a;
}

template <int N>
MEZZO_INLINE bool are_finite(const Lanes<N>& values) {
  float taints = 0;
  MEZZO_EACH(i, N) taints = fmaf(values.at[i], 0, taints);
  return taints == 0;
}

template <class T, int N>
MEZZO_INLINE bool are_finite(const Words<T, N>& values) {
  if constexpr (T::kIsFp16 || (T::kBytes == 2 && __CUDA_ARCH__ >= 800)) {
    uint32_t taints = 0;
    MEZZO_EACH(i, values.kWords) {
      if constexpr (T::kIsFp16) {
        asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(taints) : "r"(values.at[i]), "r"(0));
      } else {
        asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(taints) : "r"(values.at[i]), "r"(0));
      }
    }
    return taints == 0;
  } else {
    return are_finite<N>(static_cast<Lanes<N>>(values));
  }
}

template <int N, Op kOp, class A, class B, class Stored>
MEZZO_INLINE bool sees(const MapWatch& watch, const A& a, const B& b, const Stored& stored) {
  constexpr bool kPassesInfOn = kOp == Op::kAdd || kOp == Op::kSubtract || kOp == Op::kMultiply || kOp == Op::kScale;
  if (are_finite(stored) &&
      (kPassesInfOn || ((!watch.checks_a || are_finite(a)) && (!watch.checks_b || are_finite(b)))))
    return false;
  const Lanes<N> all[] = {a, b, stored};
  bool seen = false;
  MEZZO_EACH(i, N) seen |= watch.sees(all[0].at[i], all[1].at[i], all[2].at[i]);
  return seen;
}

template <int N>
MEZZO_INLINE void add_to(Lanes<N>& sums, const Lanes<N>& terms) {
  MEZZO_EACH(i, N) sums.at[i] += terms.at[i];
}

// prepare(place) loads what is the same all along a thread's way. fetch(loaded, place) only starts the large loads, and
// use(loaded, place, sums) does the rest. So the next kDepth packs are in flight while a thread computes.
template <int kDepth, class Loaded, class Prepare, class Fetch, class Use, class Sums>
MEZZO_INLINE void walk(uint32_t first, uint32_t step, uint32_t end, Prepare prepare, Fetch fetch, Use use, Sums* sums) {
  if (first >= end) return;
  Loaded next[kDepth] = {};
  const auto fetch_from = [&](uint32_t start) {
    MEZZO_EACH(k, kDepth) {
      if (k * step < end - start) fetch(next[k], start + k * step);
    }
  };
  fetch_from(first);
  prepare(first);
#pragma unroll 1
  for (bool goes_on = true; goes_on; first += kDepth * step) {
    Loaded loaded[kDepth];
    MEZZO_EACH(k, kDepth) loaded[k] = next[k];
    goes_on = kDepth * step < end - first;
    if (goes_on) fetch_from(first + kDepth * step);
    MEZZO_EACH(k, kDepth) {
      if (k * step < end - first) use(loaded[k], first + k * step, sums);
    }
  }
}

// Each thread takes `parts` packs.
template <int N, int kDepth, int kTerms, class Loaded, class... Body>
MEZZO_INLINE void without_sums(const KernelSchedule& schedule, Body... body) {
  constexpr uint32_t kStep = kBlockThreads * N;
  const uint32_t first = blockIdx.x * schedule.parts * kStep;
  walk<kDepth, Loaded>(first + threadIdx.x * N, kStep, min(first + schedule.parts * kStep, uint32_t(schedule.rows)),
                       body..., static_cast<Lanes<N>*>(nullptr));
}

// A block takes a strip of one group's columns, and blockIdx.y its share of the rows.
template <int N, int kDepth, int kTerms, class Loaded, class... Body>
MEZZO_INLINE void with_column_sums(const KernelSchedule& schedule, Body... body) {
  __shared__ Lanes<N> of_thread[kBlockThreads];
  const auto [groups, rows, width, parts, lanes, out] = schedule;
  const int strips = gridDim.x / groups;
  const int64_t group = blockIdx.x / strips;
  const int left = blockIdx.x % strips * lanes * N;
  const int height = kBlockThreads / lanes;
  const int level = threadIdx.x / lanes;
  const int column = left + threadIdx.x % lanes * N;
  Lanes<N> sums[kTerms] = {};
  if (level < height && column < width) {
    walk<kDepth, Loaded>((group * rows + blockIdx.y * height + level) * width + column, int64_t{parts} * height * width,
                         (group + 1) * rows * width, body..., sums);
  }
  MEZZO_EACH(term, kTerms) {
    if (term > 0) __syncthreads();
    of_thread[threadIdx.x] = sums[term];
    __syncthreads();
    if (threadIdx.x >= lanes * N || left + threadIdx.x >= width) continue;
    float total = 0;
    for (int above = 0; above < height; ++above)
      total += of_thread[above * lanes + threadIdx.x / N].at[threadIdx.x % N];
    out[((group * parts + blockIdx.y) * kTerms + term) * width + left + threadIdx.x] = total;
  }
}

// For a width of 1: a warp, or a power of two of its lanes, takes one part of a group.
template <int N, int kDepth, int kTerms, class Loaded, class... Body>
MEZZO_INLINE void with_row_sums(const KernelSchedule& schedule, Body... body) {
  const auto [groups, rows, width, parts, lanes, out] = schedule;
  const unsigned part = blockIdx.x * (kBlockThreads / lanes) + threadIdx.x / lanes;
  const int64_t group = part / parts;
  const int lane = threadIdx.x % lanes;
  Lanes<N> sums[kTerms] = {};
  if (group < groups) {
    walk<kDepth, Loaded>(group * rows + (part % parts * lanes + lane) * N, int64_t{parts} * lanes * N,
                         (group + 1) * rows, body..., sums);
  }
  MEZZO_EACH(term, kTerms) {
    float total = 0;
    MEZZO_EACH(i, N) total += sums[term].at[i];
    for (int step = lanes / 2; step > 0; step /= 2) total += __shfl_xor_sync(kFullWarp, total, step);
    if (group < groups && lane == 0) out[int64_t{part} * kTerms + term] = total;
  }
}

}  // namespace mezzo
