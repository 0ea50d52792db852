// A gain for each sample and channel, as in squeeze-and-excite, with no copy of it in the shape of x.

#pragma once

#include "mezzo/framework/kernels/map.h"
#include "mezzo/ops/elementwise/epilogue.h"

namespace mezzo {

// Whether the kernels take x, as [samples, ..., channels].
bool has_packed_samples(const Tensor& x);
// Whether they take x, and `gain` is [samples, 1, ..., 1, channels].
bool is_gain_of_samples(const Tensor& gain, const Tensor& x);

// x * gain on the tape. Its gradient for x waits for with_shift_of_samples().
Tensor multiply_samples(const Tensor& x, const Tensor& gain, const MapWatch& watch);
// That gradient plus share * shift, which is what a mean over each sample sends back. Undefined for any other gradient.
Tensor with_shift_of_samples(const Tensor& gradient, const Tensor& shift, float share);

// x * gain + share * shift, where each term rounds as if it were stored. The shift and the watch are optional.
struct SampleScaling {
  Tensor x;
  Tensor gain;
  std::optional<MapWatch> watch;
  Tensor shift;
  float share = 0;
};
void scale_samples(Cpu, const SampleScaling& scaling, const Tensor& out);
void scale_samples(Cuda, const SampleScaling& scaling, const Tensor& out);

// `factor` times each sample's and channel's FP32 sum of x or, if there is another, of their rounded products.
void sum_samples(Cpu, const Tensor& x, const Tensor& other, float factor, const Tensor& out);
void sum_samples(Cuda, const Tensor& x, const Tensor& other, float factor, const Tensor& out);

struct PendingScaling final : Deferred {
  explicit PendingScaling(SampleScaling of) : scaling(std::move(of)) {}
  Tensor compute() const override;

  SampleScaling scaling;
};

// An x that the GPU's two kernels can make as they load, so that it is never stored. Each is false if it cannot.
class SampleSource : public Producer {
 public:
  virtual bool scale_unstored(const SampleScaling& scaling, const Tensor& out) const = 0;
  virtual bool sum_unstored(const Tensor& result, const Tensor& other, float factor, const Tensor& out) const = 0;
};

}  // namespace mezzo
