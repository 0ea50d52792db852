#pragma once

#include "mezzo/framework/runtime/backend.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// An activation comes alone or behind a shift, and a drop or a last ReLU only in a norm's kernel.
// It raises the overflow flag for any inf or NaN, but for one in a residual that was checked, which is a mask's.
struct EpiloguePass {
  Tensor x;
  Epilogue epilogue;
  Tensor out;
  Tensor narrow;  // optional: a copy in another type
};
void run_epilogue(Cpu, const EpiloguePass& pass);
void run_epilogue(Cuda, const EpiloguePass& pass);

// g = dy + other, and out = g times the gain or the activation's slope at x. All but dy are optional.
struct GatePass {
  int64_t width;
  Tensor dy;
  Tensor other;
  Tensor g;
  Tensor x;
  Tensor gain;
  std::optional<Op> activation;
  Tensor out;
  Tensor activated;

  int kinds_of_sums() const { return gain.defined() ? 2 : 1; }
};
// Returns partial sums of `out`, or of g if there is none; with a gain, also of g * x.
Tensor run_gate(Cpu, const GatePass& pass);
Tensor run_gate(Cuda, const GatePass& pass);

}  // namespace mezzo
