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
        columns(width),
        inverse_scale(Tensor::empty({}, DType::kFloat32, values.device())),
        amaxes(of.scales ? of.scales->amaxes : Tensor::zeros({sizeof(Fp8Amax)}, DType::kUInt8, values.device())) {}

  int64_t rows() const { return matrix.numel() / columns; }
  Shape shape_of(bool transpose) const {
    return transpose ? Shape{columns, round_up(rows(), kFp8Multiple)} : Shape{rows(), columns};
  }
  // Asks for that copy, which the cast will fill.
  Fp8Rows want(bool transpose) {
    Tensor& bytes = transpose ? transposed : straight;
    bytes = Tensor::empty(shape_of(transpose), DType::kUInt8, matrix.device());
    return {bytes, inverse_scale, format_of(which)};
  }

  Fp8Cast cast() const {
    const int64_t place = site.scales ? site.first + static_cast<int64_t>(which) : 0;
    return {rows(),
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

struct Fp8GemmTask {
  Tensor compute() const;

  Fp8Rows a{};
  Fp8Rows b{};
  Tensor bias;
  Shape shape;
  Tensor transposed_input;  // for an input's gradient: what the weight's gradient waits for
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
};

// The whole cast of a gradient. Its result is the partial sums of that.
struct Fp8GradientCall {
  using Result = Tensor;

  const Fp8Copies& gradient;
};

}  // namespace mezzo
