#pragma once

#include <span>

#include "mezzo/framework/runtime/backend.h"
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
};

// total += addend for each, in order.
void accumulate(Cpu, std::span<const Accumulation> accumulations);
void accumulate(Cuda, std::span<const Accumulation> accumulations);

}  // namespace mezzo
