#pragma once

#include <vector>

#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/row_norm/kernels.h"

namespace mezzo {

inline std::vector<float> vector_or(const Tensor& vector, int64_t width, float otherwise) {
  return vector.defined() ? Elements(vector).read(0, width) : std::vector<float>(width, otherwise);
}

inline RowScale measure_row(const RowNormRule& rule, const std::vector<float>& values) {
  return rule.measure(values[0], [&](auto term) {
    double total = 0;
    for (const float value : values) total += term(value);
    return static_cast<float>(total);
  });
}

// Turns g, which is dy times the weight, into the input's gradient.
inline void send_row_back(const RowNormRule& rule, const RowScale& scale, const std::vector<float>& x,
                          std::vector<float>& g) {
  double sum = 0;
  double products = 0;
  for (size_t i = 0; i < g.size(); ++i) {
    sum += g[i];
    products += g[i] * scale.normalized(x[i]);
  }
  for (size_t i = 0; i < g.size(); ++i)
    g[i] = rule.input_gradient(scale, x[i], g[i], static_cast<float>(sum), static_cast<float>(products));
}

}  // namespace mezzo
