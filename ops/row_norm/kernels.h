#pragma once

#include <cmath>
#include <functional>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/ops/elementwise/epilogue.h"
#include "mezzo/ops/elementwise/fp8_cast.h"

namespace mezzo {

struct RowDerivatives {
  MEZZO_PORTABLE float at(float g, float normalized) const {
    return (g - through_mean - normalized * through_divisor) * factor;
  }

  float through_mean;
  float through_divisor;
  float factor;
};

struct RowNormRule {
  // sum(term) adds up term(value) over the row. For rows that are measured in step, any(x) is whether x holds for one.
  template <class Sum, class Any = std::identity>
  MEZZO_PORTABLE RowScale measure(float first, Sum sum, Any any = {}) const {
    RowScale row{};
    float squares = 0;
    for (int attempt = 0; attempt < 2; ++attempt) {
      row = {squares * 0 == 0 ? 1 : 0x1p-80F};
      if (op == Op::kLayerNorm) {
        row.origin = first * row.shrink;
        row.mean = sum([&](float x) { return row.centred(x); }) / width;
      }
      squares = sum([&](float x) { return row.centred(x) * row.centred(x); });
      if (!any(squares * 0 != 0)) break;
    }
    if (op == Op::kL2Normalize) {
      const bool is_short = sqrtf(squares) < epsilon * row.shrink;
      row.inverse = 1 / (is_short ? epsilon * row.shrink : sqrtf(squares));
      row.share = is_short ? 0 : 1;
    } else {
      row.inverse = 1 / sqrtf(squares / width + epsilon * row.shrink * row.shrink);
      row.share = 1 / width;
    }
    return row;
  }

  // g is dy times the weight. The sums are of g, and of g times the normalised value.
  MEZZO_PORTABLE RowDerivatives derivatives(const RowScale& row, float sum_of_g, float sum_of_products) const {
    return {op == Op::kLayerNorm ? sum_of_g * row.share : 0, sum_of_products * row.share, row.inverse * row.shrink};
  }
  MEZZO_PORTABLE float input_gradient(const RowScale& row, float x, float g, float sum_of_g,
                                      float sum_of_products) const {
    return derivatives(row, sum_of_g, sum_of_products).at(g, row.normalized(x));
  }

  Op op;
  float width;
  float epsilon;
};

struct RowNorm {
  RowNormRule rule;
  Tensor x;
  Tensor weight;
  Tensor bias;
  Tensor scales;  // a RowScale for each row
};
// Fills in `scales`. Only `out` and `dx` round.
void normalize_rows(Cpu, const RowNorm& norm, const Tensor& out);
void normalize_rows(Cuda, const RowNorm& norm, const Tensor& out);

void row_norm_gradient(Cpu, const RowNorm& norm, const Tensor& dy, const Tensor& dx);
void row_norm_gradient(Cuda, const RowNorm& norm, const Tensor& dy, const Tensor& dx);

// Each row of `parts` gets a share of the weight's gradient.
void row_norm_weight_parts(Cpu, const RowNorm& norm, const Tensor& dy, const Tensor& parts);
void row_norm_weight_parts(Cuda, const RowNorm& norm, const Tensor& dy, const Tensor& parts);

// All that in one pass each way, for rows that fit in registers.
constexpr bool can_hold_rows(int64_t width) { return width % 8 == 0 && width <= 4096; }
// If `before` has an x, its result is the norm's input. With no `out`, it takes the first turn of `cast`.
void normalize_held_rows(Cuda, const RowNorm& norm, const EpiloguePass& before, const Tensor& out, const Fp8Cast& cast);

struct RowGradients {
  Tensor dy;       // of x's type, unless that is FP32
  Tensor earlier;  // optional: added to dx
  Tensor dx;
  Tensor normalized;  // optional: gets the norm's result again
  // Optional, for an FP32 input that is a sum with x * scale in it: x and its gradient have dy's type, which is a half.
  ThroughScale branch;
};
// Wider rows leave no registers for a branch.
inline constexpr int64_t kWidestWithBranch = 3072;
// Returns partial sums [parts, kinds, width]: the weight's gradient and the bias's. Then come those of a branch, or for
// halves those of dx, which is often what a linear layer's bias needs next.
constexpr int kinds_of_held_sums(bool of_halves, bool has_branch) { return has_branch ? 4 : of_halves ? 3 : 2; }
Tensor send_held_rows_back(Cuda, const RowNorm& norm, const RowGradients& gradients);

}  // namespace mezzo
