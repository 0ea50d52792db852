#pragma once

#include <span>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

void fill(Cpu, const Tensor& tensor, float value);
void fill(Cuda, const Tensor& tensor, float value);

// Element by element through float, rounding to nearest even.
void convert(Cpu, const Tensor& from, const Tensor& to);
void convert(Cuda, const Tensor& from, const Tensor& to);

// out = a + b, in float, rounded once.
void add_tensors(Cpu, const Tensor& a, const Tensor& b, const Tensor& out);
void add_tensors(Cuda, const Tensor& a, const Tensor& b, const Tensor& out);

struct Accumulation {
  Tensor total;  // FP32
  Tensor addend;
  float* reached = nullptr;  // set to 1, if it is given
  // Optional, int32: for each row of the total, the addend's row that it gets, or -1 for none. Rows are whole packs,
  // and the total has under 2^31 elements.
  Tensor places;
};

// total += addend for each, in order.
void accumulate(Cpu, std::span<const Accumulation> accumulations);
void accumulate(Cuda, std::span<const Accumulation> accumulations);

// Raises the overflow flag unless every element is finite.
void check_finite(Cpu, const Tensor& x);
void check_finite(Cuda, const Tensor& x);

// As convert(), and raises the flag where a finite value does not stay so. With `may_mask`, -inf is let through.
void convert_watched(Cpu, const Tensor& from, const Tensor& to, bool may_mask);
void convert_watched(Cuda, const Tensor& from, const Tensor& to, bool may_mask);

MEZZO_PORTABLE bool overflows_in_cast(float from, float to, bool may_mask) {
  return is_finite(from) && !is_finite(to) && !(may_mask && to < 0);
}

}  // namespace mezzo
