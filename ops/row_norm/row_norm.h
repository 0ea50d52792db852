#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Each is over the last axis, in FP32, and no finite input overflows its sum of squares. `weight` and `bias` are
// optional FP32 vectors.
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, float epsilon = 1e-5F);
Tensor rms_norm(const Tensor& x, const Tensor& weight = {}, float epsilon = 1e-6F);
// Divides by the row's length, or by `epsilon` if that is larger.
Tensor l2_normalize(const Tensor& x, float epsilon = 1e-12F);

// As layer_norm(), but over each sample's group of neighbouring channels in [batch, ..., channels].
Tensor group_norm(const Tensor& x, int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  float epsilon = 1e-5F);
// Each channel of each sample by itself.
inline Tensor instance_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {},
                            float epsilon = 1e-5F) {
  return group_norm(x, x.size(-1), weight, bias, epsilon);
}

}  // namespace mezzo
