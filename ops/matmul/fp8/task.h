#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/ops/matmul/fp8/kernels.h"

namespace mezzo {

// One tensor of a site, on its way to FP8.
struct Fp8Copies {
  Fp8Copies(const Fp8Site& of, Fp8Tensor tensor, const Tensor& values, int64_t width)
      : site(of),
        which(tensor),
        matrix(values),
        rows(values.numel() / width),
        columns(width),
        inverse_scale(Tensor::empty({}, DType::kFloat32, values.device())),
        amaxes(of.scales ? of.scales->amaxes : Tensor::zeros({sizeof(Fp8Amax)}, DType::kUInt8, values.device())) {}

  Shape shape_of(bool transpose) const {
    return transpose ? Shape{columns, round_up(rows, kFp8Multiple)} : Shape{rows, columns};
  }
  // Asks for that copy, which the cast will fill.
  Fp8Rows want(bool transpose) {
    Tensor& bytes = transpose ? transposed : straight;
    bytes = Tensor::empty(shape_of(transpose), DType::kUInt8, matrix.device());
    return rows_of(transpose);
  }
  Fp8Rows rows_of(bool transpose) const { return {transpose ? transposed : straight, inverse_scale, format_of(which)}; }

  Fp8Cast cast() const {
    const int64_t place = site.scales ? site.first + static_cast<int64_t>(which) : 0;
    return {rows,
            columns,
            format_of(which),
            site.scales ? site.scales->scales.data<Fp8Scale>() + place : nullptr,
            amaxes.data<Fp8Amax>() + place,
            straight.defined() ? straight.data<uint8_t>() : nullptr,
            transposed.defined() ? transposed.data<uint8_t>() : nullptr,
            inverse_scale.data<float>()};
  }

  void show_watcher() const {
    if (Fp8Watcher* watcher = thread_context().fp8_watcher; watcher != nullptr && site.site != nullptr)
      watcher->on_cast(*site.site, which, matrix, inverse_scale);
  }

  Fp8Site site;
  Fp8Tensor which;
  Tensor matrix;
  int64_t rows;
  int64_t columns;
  Tensor inverse_scale;
  Tensor amaxes;
  Tensor straight;
  Tensor transposed;
  bool had_first_turn = false;
};

// The cast of an input for the weight's gradient. The backward pass of the op behind that input may yet write it.
struct Fp8TransposeTask {
  Fp8Copies with_room() const;
  Tensor compute() const;

  Fp8Copies copies;
};

// A by-product of a layer's result: how its gradient will be cast. A kernel that makes that gradient may do so ahead of
// the layer's backward pass, and leave the Fp8Copies as a by-product of the gradient.
struct Fp8GradientPlan {
  Fp8Copies copies_of(const Tensor& gradient) const {
    Fp8Copies copies(site, Fp8Tensor::kGradient, gradient, columns);
    if (straight) copies.want(false);
    if (transposed) copies.want(true);
    return copies;
  }

  Fp8Site site;
  int64_t columns;
  bool straight;
  bool transposed;
};

// What casts to FP8 offer to the patterns.

struct Fp8PrologueCall {
  using Result = std::optional<Fp8Prologue>;

  const Tensor& matrix;
  int64_t columns;
};

inline bool runs_in_cast(const Tensor& matrix, int64_t columns) {
  return fused(Fp8PrologueCall{matrix, columns}).has_value();
}

// The first turn of an input's cast.
struct Fp8InputCall {
  using Result = bool;

  const Fp8Copies& input;
  bool is_also_read;  // most likely, in 16 bits
};

// The casts of a gradient and its siblings, by their plans.
struct Fp8GradientsCall {
  using Result = bool;

  const Tensor& gradient;
};

// The straight cast of a gradient that nothing else will read, perhaps into longer rows.
struct Fp8LastReadCall {
  using Result = std::optional<Fp8Rows>;

  const Tensor& gradient;
  int64_t columns;
};

// The whole cast of a gradient. Its result is the partial sums of that.
struct Fp8GradientCall {
  using Result = Tensor;

  const Fp8Copies& gradient;
};

}  // namespace mezzo
