#include "mezzo/models/onnx/node.h"

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// x times a matrix, which `linear` takes as it lies where the file has transposed it.
OnnxValue times_matrix(const OnnxValue& x, const OnnxValue& matrix, const Tensor& bias = {}) {
  const AxisOrder order = with_last(x.order(), {x.rank() - 1});
  if (matrix.order()[0] == 1) return {linear(x.dense(order), matrix.dense(), bias), order};
  const Tensor product = matmul(x.dense(order), matrix.dense());
  return {bias.defined() ? product + cast(bias, product.dtype()) : product, order};
}

OnnxValue matrix_product(const OnnxValue& a, const OnnxValue& b) {
  // Exact up to 2^24.
  if (!is_floating(a.dtype()) && !is_floating(b.dtype())) {
    const PrecisionScope wide(Precision::kFp32);
    return matrix_product(a.plain().to(DType::kFloat32), b.plain().to(DType::kFloat32)).plain().to(a.dtype());
  }
  if (b.rank() == 2) return times_matrix(a, b);
  if (a.rank() == 1 && b.rank() > 2) return squeeze(matmul(unsqueeze(a.plain(), 0), b.plain()), -2);
  return matmul(a.plain(), b.plain());
}

OnnxValue affine_value(const OnnxValue& x, const OnnxValue& matrix, const OnnxValue& bias, float factor = 1,
                       float bias_factor = 1) {
  if (matrix.rank() == 2 && bias.shape() == Shape{matrix.size(1)} && factor == 1 && bias_factor == 1)
    return times_matrix(x, matrix, bias.plain());
  const OnnxValue product = matrix_product(x, matrix);
  OnnxValue scaled = factor == 1 ? product : product.with(product.compact() * factor);
  if (!bias.exists()) return scaled;
  return combine({scaled, bias}, [&](const std::vector<Tensor>& in) {
    return in[0] + (bias_factor == 1 ? in[1] : in[1] * bias_factor);
  });
}

OnnxValue gemm_value(const NodeCall& call) {
  const auto operand = [&](size_t input, std::string_view turned) {
    return call[input].transposed(call.flag(turned) ? std::vector{1, 0} : std::vector{0, 1});
  };
  return affine_value(operand(0, "transA"), operand(1, "transB"),
                      call.has(2) && call[2].number() != 0 ? call[2] : OnnxValue(), call.real("alpha", 1),
                      call.real("beta", 1));
}

OnnxValue einsum_value(const NodeCall& call) {
  const onnx::Attribute* equation = call.node.attribute("equation");
  require(equation != nullptr, "it has no equation");
  std::vector<Tensor> operands;
  operands.reserve(call.inputs.size());
  for (size_t i = 0; i < call.inputs.size(); ++i) operands.push_back(call[i].plain());
  return einsum(equation->text(), operands);
}

}  // namespace

OnnxOps matrix_ops() {
  using Call = const NodeCall&;
  return {
      {"MatMul", {[](Call call) { return matrix_product(call[0], call[1]); }, 2}},
      {".Linear", {[](Call call) { return affine_value(call[0], call[1], call[2]); }, 3}},
      {"Gemm", {gemm_value, 3}},
      {"Einsum", {einsum_value, kAnyCount}},
  };
}

}  // namespace mezzo
