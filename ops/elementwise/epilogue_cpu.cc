#include <algorithm>

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/overflow_flag.h"
#include "mezzo/ops/elementwise/epilogue_kernels.h"
#include "mezzo/ops/elementwise/vectors.h"
#include "mezzo/ops/reduce/rows.h"

namespace mezzo {
namespace {

std::vector<float> all_of(const Tensor& vector) {
  return vector.defined() ? Elements(vector).read(0, vector.numel()) : std::vector<float>();
}

template <class Combine>
void combine(std::vector<float>& values, const std::vector<float>& others, Combine how) {
  std::ranges::transform(values, others, values.begin(), how);
}

}  // namespace

void run_epilogue(Cpu, const EpiloguePass& pass) {
  const Epilogue& epilogue = pass.epilogue;
  const int64_t width = pass.x.size(-1);
  const std::vector<float> shifts = all_of(epilogue.shift);
  const std::vector<float> gains = all_of(epilogue.gain);
  const Tensor of_product_type = Tensor::empty({1}, epilogue.type_of_product);
  const Elements as_x(pass.x);
  const Elements as_product(of_product_type);
  const Elements as_result(pass.out);
  const Elements residual(epilogue.residual);
  const Elements narrow(pass.narrow);
  const bool may_mask = !is_unchecked(epilogue.residual);
  const OverflowFlag flag = overflow_flag(pass.x.device());
  for_each_row(pass.x, pass.out, [&](int64_t row, std::vector<float>& values) {
    if (!shifts.empty()) combine(values, shifts, std::plus());
    as_x.round(values);
    if (const std::optional<Op> op = epilogue.activation) {
      flag.raise_if(!are_finite(values));
      apply_activation(*op, values);
      as_x.round(values);
    }
    if (!gains.empty()) {
      combine(values, gains, std::multiplies());
      as_product.round(values);
    }
    flag.raise_if(!are_finite(values));
    std::vector<float> addends(width);
    if (residual) {
      residual.read(row * width, addends);
      combine(values, addends, std::plus());
    }
    std::vector<float> last = values;
    as_result.round(last);
    if (narrow) {
      narrow.write(row * width, last);
      narrow.round(last);
    }
    if (are_finite(last)) return;
    for (int64_t i = 0; i < width; ++i) flag.raise_if(!is_finite(last[i]) && !(may_mask && !is_finite(addends[i])));
  });
}

Tensor run_gate(Cpu, const GatePass& pass) {
  constexpr int64_t kRowsInPart = 64;
  const int64_t width = pass.width;
  const int64_t rows = pass.dy.numel() / width;
  Tensor parts = Tensor::zeros({ceil_div(rows, kRowsInPart), pass.kinds_of_sums(), width});
  auto* all_sums = parts.data<float>();
  const std::vector<float> gains = all_of(pass.gain);
  const Elements dy(pass.dy);
  const Elements other(pass.other);
  const Elements inputs(pass.x);
  const Elements joined(pass.g);
  const Elements out(pass.out);
  const Elements activated(pass.activated);
  const int64_t kinds = pass.kinds_of_sums();
  const auto store = [&](const Elements& to, int64_t row, std::vector<float>& values) {
    if (!to) return;
    to.write(row * width, values);
    to.round(values);
  };
  parallel_for(parts.size(0), 1, [&](int64_t part, int64_t) {
    float* sums = all_sums + part * kinds * width;
    for (int64_t row = part * kRowsInPart; row < std::min(rows, (part + 1) * kRowsInPart); ++row) {
      std::vector<float> g = dy.read(row * width, width);
      if (other) combine(g, other.read(row * width, width), std::plus());
      store(joined, row, g);
      std::vector<float> x = inputs ? inputs.read(row * width, width) : std::vector<float>();
      for (size_t i = 0; i < gains.size(); ++i) {
        sums[width + i] += g[i] * x[i];
        g[i] *= gains[i];
      }
      if (const std::optional<Op> op = pass.activation) {
        multiply_by_slope(*op, x, g);
        if (activated) apply_activation(*op, x);
        store(activated, row, x);
      }
      store(out, row, g);
      for (int64_t i = 0; i < width; ++i) sums[i] += g[i];
    }
  });
  return parts;
}

}  // namespace mezzo
