#include "mezzo/ops/reduce/rows.h"
#include "mezzo/ops/row_norm/cpu_rows.h"

namespace mezzo {

void normalize_rows(Cpu, const RowNorm& norm, const Tensor& out) {
  const std::vector<float> weights = vector_or(norm.weight, out.size(-1), 1);
  const std::vector<float> shifts = vector_or(norm.bias, out.size(-1), 0);
  auto* scales = norm.scales.data<RowScale>();
  for_each_row(norm.x, out, [&](int64_t row, std::vector<float>& values) {
    const RowScale& scale = scales[row] = measure_row(norm.rule, values);
    for (size_t i = 0; i < values.size(); ++i) values[i] = scale.normalized(values[i]) * weights[i] + shifts[i];
  });
}

void row_norm_gradient(Cpu, const RowNorm& norm, const Tensor& dy, const Tensor& dx) {
  const int64_t width = dy.size(-1);
  const std::vector<float> weights = vector_or(norm.weight, width, 1);
  const Elements inputs(norm.x);
  const auto* scales = norm.scales.data<RowScale>();
  for_each_row(dy, dx, [&](int64_t row, std::vector<float>& g) {
    for (int64_t i = 0; i < width; ++i) g[i] *= weights[i];
    send_row_back(norm.rule, scales[row], inputs.read(row * width, width), g);
  });
}

void row_norm_weight_parts(Cpu, const RowNorm& norm, const Tensor& dy, const Tensor& parts) {
  const int64_t width = dy.size(-1);
  const Elements inputs(norm.x);
  const Elements gradients(dy);
  const Elements out(parts);
  const auto* scales = norm.scales.data<RowScale>();
  parallel_for(parts.size(0), 1, [&](int64_t part, int64_t) {
    std::vector<float> totals(width);
    for (int64_t row = part; row < dy.numel() / width; row += parts.size(0)) {
      const std::vector<float> x = inputs.read(row * width, width);
      const std::vector<float> g = gradients.read(row * width, width);
      for (int64_t i = 0; i < width; ++i) totals[i] += g[i] * scales[row].normalized(x[i]);
    }
    out.write(part * width, totals);
  });
}

}  // namespace mezzo
