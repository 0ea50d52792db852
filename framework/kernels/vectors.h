#pragma once

#include <span>

#include "mezzo/framework/kernels/map.h"

namespace mezzo {

// Replaces each third[i] with rule.at(a[i], b[i], third[i]), in the CPU's vectors. Exponentials may be off by a few
// more units in FP32's last place than there. No result depends on its place, so fused and unfused ops give the same
// bits. `a` and `b` may be `third`.
void apply_in_vectors(const MapRule& rule, std::span<const float> a, std::span<const float> b, std::span<float> third);

bool sees_overflow(const MapWatch& watch, std::span<const float> a, std::span<const float> b,
                   std::span<const float> stored);

inline void apply_activation(Op op, std::span<float> values) { apply_in_vectors({op}, values, values, values); }

inline void multiply_by_derivative(Op op, std::span<const float> x, std::span<float> gradient) {
  apply_in_vectors({op, MapResult::kGradientOfA}, x, x, gradient);
}

}  // namespace mezzo
