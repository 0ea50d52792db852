#pragma once

#include "mezzo/ops/row_norm/kernels.h"

namespace mezzo {

// A group is a row whose elements lie in short runs, one at each pixel.
struct GroupShape {
  constexpr int64_t run() const { return channels / per_sample; }
  constexpr int64_t channel_of(int64_t group, int64_t i) const { return group % per_sample * run() + i % run(); }
  constexpr int64_t offset_of(int64_t group, int64_t i) const {
    return group / per_sample * per_sample * size + i / run() * channels + channel_of(group, i);
  }

  int64_t count;
  int64_t per_sample;
  int64_t size;
  int64_t channels;
};

struct GroupNormTask {
  RowNormRule rule;
  GroupShape shape;
  Tensor x;
  Tensor weight;
  Tensor scales;  // a RowScale for each group
};

// Fills in `scales`. Only `out` and `dx` round.
void normalize_groups(Cpu, const GroupNormTask& task, const Tensor& bias, const Tensor& out);
void normalize_groups(Cuda, const GroupNormTask& task, const Tensor& bias, const Tensor& out);

// `products`, if it is defined, gets dy times the normalised value, in FP32.
void group_norm_gradient(Cpu, const GroupNormTask& task, const Tensor& dy, const Tensor& dx, const Tensor& products);
void group_norm_gradient(Cuda, const GroupNormTask& task, const Tensor& dy, const Tensor& dx, const Tensor& products);

}  // namespace mezzo
