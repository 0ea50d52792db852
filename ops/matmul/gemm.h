#pragma once

#include "mezzo/framework/runtime/backend.h"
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
};
void gemm(Cpu, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out);
void gemm(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out);

// The three products of y = x * transpose(w), with x [rows, in] and w [out, in].
struct LinearShape {
  int64_t rows;
  int64_t in;
  int64_t out;
  bool tf32;

  Gemm forward() const { return {rows, out, in, false, true, tf32}; }          // of x and w
  Gemm input_gradient() const { return {rows, in, out, false, false, tf32}; }  // of dy and w
  Gemm weight_gradient() const { return {out, in, rows, true, false, tf32}; }  // of dy and x
};

struct FloatMatrix {
  float* data;
  int64_t row_stride;
};
// The same product on the calling thread, added to `out`. At most one operand is transposed.
void add_product(const Gemm& problem, FloatMatrix a, FloatMatrix b, FloatMatrix out);

}  // namespace mezzo
