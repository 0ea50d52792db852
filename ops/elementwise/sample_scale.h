// A scale for each sample and channel, as in squeeze-and-excite, with no copy of it in the shape of x.

#pragma once

#include "mezzo/framework/kernels/map.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// Whether the kernels take x, as [samples, ..., channels].
inline bool has_packed_samples(const Tensor& x) {
  return x.rank() >= 3 && x.numel() > 0 && x.numel() < int64_t{1} << 31 && x.size(-1) % 8 == 0;
}
// x * scale + share * bias, where each term rounds as if it were stored. The bias and the watch are optional.
struct SampleScaling {
  Tensor x;
  Tensor scale;
  std::optional<MapWatch> watch;
  Tensor bias;
  float share = 0;
};
void scale_samples(Cpu, const SampleScaling& scaling, const Tensor& out);
void scale_samples(Cuda, const SampleScaling& scaling, const Tensor& out);

// `factor` times each sample's and channel's FP32 sum of x or, if there is another, of their rounded products.
void sum_samples(Cpu, const Tensor& x, const Tensor& other, float factor, const Tensor& out);
void sum_samples(Cuda, const Tensor& x, const Tensor& other, float factor, const Tensor& out);

// For patterns, on a GPU: sum_samples().
struct SampleSumsCall {
  using Result = bool;

  Tensor x;
  Tensor other;
  float factor;
  Tensor out;
};

}  // namespace mezzo
