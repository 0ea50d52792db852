#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// out[rows, columns] = a[rows, inner] * b[inner, columns], all row-major and of one type. A transposed operand is
// stored the other way round. Products add up in FP32 and round once.
struct Gemm {
  int64_t rows;
  int64_t columns;
  int64_t inner;
  bool transpose_a;
  bool transpose_b;
  bool tf32;
  int64_t batch = 1;  // so many GEMMs, whose matrices lie one after another

  double flops() const { return 2.0 * static_cast<double>(batch * rows * columns) * static_cast<double>(inner); }
  // The length of a stored row.
  int64_t stride_of_a() const { return transpose_a ? rows : inner; }
  int64_t stride_of_b() const { return transpose_b ? inner : columns; }
};
// The bias, [columns], joins the sum before it rounds. It is for one GEMM of a and a transposed b.
void gemm(Cpu, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias = {});
void gemm(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias = {});

// A new tensor of that shape with the GEMM.
Tensor run_gemm(const Gemm& problem, const Tensor& a, const Tensor& b, const Shape& shape, const Tensor& bias = {});

// Of two batches of matrices with the same leading axes.
struct Transposes {
  bool a;
  bool b;
};
Tensor batched_gemm(const Tensor& a, const Tensor& b, Transposes transposes, bool tf32);

// The three GEMMs of y = x * transpose(w), with x [rows, in] and w [out, in].
struct LinearShape {
  int64_t rows;
  int64_t in;
  int64_t out;
  bool tf32;

  Gemm forward() const { return {rows, out, in, false, true, tf32}; }          // of x and w
  Gemm input_gradient() const { return {rows, in, out, false, false, tf32}; }  // of dy and w
  Gemm weight_gradient() const { return {out, in, rows, true, false, tf32}; }  // of dy and x
};

}  // namespace mezzo
