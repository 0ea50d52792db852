#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// linear's weight is stored transposed; matmul's is not.
Tensor product(Op op, const Tensor& input, const Tensor& weight) {
  const bool transposed = op == Op::kLinear;
  const OpTypes types = types_for(op, {input, weight});
  require(input.rank() >= 1 && weight.rank() == 2 && input.size(-1) == weight.size(transposed ? 1 : 0),
          "{}: shapes {} and {} do not match; they must be {}", name_of(op), input.shape(), weight.shape(),
          transposed ? "[..., in] and [out, in]" : "[..., inner] and [inner, columns]");
  Shape result = input.shape();
  result.back() = weight.size(transposed ? 0 : 1);
  if (input.numel() == 0 || weight.numel() == 0)
    return record_constant(name_of(op), result, types.output, {input, weight});
  const LinearShape shape{input.numel() / input.size(-1), input.size(-1), result.back(), types.tf32};
  const Tensor x = cast(input, types.input);
  const Tensor w = cast(weight, types.input);
  Gemm forward = shape.forward();
  forward.transpose_b = transposed;
  return record(name_of(op), Sight::kSpreads, product_of(forward, x, w, result), {x, w},
                [x, w, shape, transposed](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  Gemm to_input = shape.input_gradient();
                  to_input.transpose_b = !transposed;
                  if (gradients.wanted(0)) gradients.set(0, product_of(to_input, dy, w, x.shape()));
                  if (!gradients.wanted(1)) return;
                  Gemm to_weight = shape.weight_gradient();
                  if (!transposed) std::swap(to_weight.rows, to_weight.columns);
                  gradients.set(1, product_of(to_weight, transposed ? dy : x, transposed ? x : dy, w.shape()));
                });
}

Tensor product_of_batches(const Tensor& left, const Tensor& right) {
  const OpTypes types = types_for(Op::kMatmul, {left, right});
  const auto leading = [](const Tensor& x) { return Shape(x.shape().begin(), x.shape().end() - 2); };
  const std::optional<Shape> batch = left.rank() >= 2 ? broadcast_shape(leading(left), leading(right)) : std::nullopt;
  require(batch && left.size(-1) == right.size(-2),
          "matmul: shapes {} and {} do not match; they must be [..., rows, inner] and [..., inner, columns]",
          left.shape(), right.shape());
  if (left.numel() == 0 || right.numel() == 0) {
    Shape result = *batch;
    result.insert(result.end(), {left.size(-2), right.size(-1)});
    return record_constant(name_of(Op::kMatmul), result, types.output, {left, right});
  }
  const auto whole = [&](const Tensor& x) {
    Shape shape = *batch;
    shape.insert(shape.end(), {x.size(-2), x.size(-1)});
    return expand(cast(x, types.input), shape);
  };
  const Tensor a = whole(left);
  const Tensor b = whole(right);
  name_work(name_of(Op::kMatmul));
  return record(name_of(Op::kMatmul), Sight::kSpreads, batched_product(a, b, {}, types.tf32), {a, b},
                [a, b, types](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  if (gradients.wanted(0)) gradients.set(0, batched_product(dy, b, {.b = true}, types.tf32));
                  if (gradients.wanted(1)) gradients.set(1, batched_product(a, dy, {.a = true}, types.tf32));
                });
}

}  // namespace

Tensor product_of(const Gemm& problem, const Tensor& a, const Tensor& b, const Shape& shape) {
  Tensor out = Tensor::empty(shape, a.dtype(), a.device());
  dispatch(a.device(), [&](auto backend) { gemm(backend, problem, a, b, out); });
  return out;
}

Tensor batched_product(const Tensor& a, const Tensor& b, Transposes transposes, bool tf32) {
  const Gemm problem{a.size(transposes.a ? -1 : -2),
                     b.size(transposes.b ? -2 : -1),
                     a.size(transposes.a ? -2 : -1),
                     transposes.a,
                     transposes.b,
                     tf32,
                     a.numel() / a.size(-1) / a.size(-2)};
  Shape shape(a.shape().begin(), a.shape().end() - 2);
  shape.insert(shape.end(), {problem.rows, problem.columns});
  return product_of(problem, a, b, shape);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (b.rank() > 2) return product_of_batches(a, b);
  if (b.rank() != 1) return product(Op::kMatmul, a, b);
  const DType dtype = types_for(Op::kMatmul, {a, b}).input;
  const Tensor column = product(Op::kMatmul, a, reshape(cast(b, dtype), {b.size(0), 1}));
  return reshape(column, Shape(a.shape().begin(), a.shape().end() - 1));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor y = product(Op::kLinear, x, weight);
  if (!bias.defined()) return y;
  require(bias.shape() == Shape{y.size(-1)}, "linear: the bias has shape {}, not [{}]", bias.shape(), y.size(-1));
  return y + cast(bias, y.dtype());
}

}  // namespace mezzo
