#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/shape/padding.h"

namespace mezzo {
namespace {

Tensor run(const Gemm& problem, const Tensor& a, const Tensor& b, const Shape& shape) {
  Tensor out = Tensor::empty(shape, a.dtype(), a.device());
  dispatch(a.device(), [&](auto backend) { gemm(backend, problem, a, b, out); });
  return out;
}

Shape with_last(Shape shape, int64_t size) {
  shape.back() = size;
  return shape;
}

// linear's weight is stored transposed; matmul's is not.
Tensor product(Op op, const Tensor& input, const Tensor& weight) {
  const bool transposed = op == Op::kLinear;
  const OpTypes types = types_for(op, {input, weight});
  require(input.rank() >= 1 && weight.rank() == 2 && input.size(-1) == weight.size(transposed ? 1 : 0),
          "{}: shapes {} and {} do not match; they must be {}", name_of(op), input.shape(), weight.shape(),
          transposed ? "[..., in] and [out, in]" : "[..., inner] and [inner, columns]");
  const int64_t columns = weight.size(transposed ? 0 : 1);
  const int64_t multiple = wants_padding(input.device(), types) ? kTensorCoreMultiple : 1;
  const LinearShape shape{input.numel() / input.size(-1), round_up(input.size(-1), multiple),
                          round_up(columns, multiple), types.tf32};

  const Tensor x = resize(input, with_last(input.shape(), shape.in), types.input);
  const Tensor w = resize(weight, transposed ? Shape{shape.out, shape.in} : Shape{shape.in, shape.out}, types.input);
  Gemm forward = shape.forward();
  forward.transpose_b = transposed;
  const Tensor y = record(name_of(op), run(forward, x, w, with_last(x.shape(), shape.out)), {x, w},
                          [x, w, shape, transposed](Gradients& gradients) {
                            const Tensor& dy = gradients.of_output();
                            Gemm to_input = shape.input_gradient();
                            to_input.transpose_b = !transposed;
                            if (gradients.wanted(0)) gradients.set(0, run(to_input, dy, w, x.shape()));
                            if (!gradients.wanted(1)) return;
                            Gemm to_weight = shape.weight_gradient();
                            if (!transposed) std::swap(to_weight.rows, to_weight.columns);
                            gradients.set(1, run(to_weight, transposed ? dy : x, transposed ? x : dy, w.shape()));
                          });
  return resize(y, with_last(y.shape(), columns), types.output);
}

}  // namespace

Tensor matmul(const Tensor& a, const Tensor& b) { return product(Op::kMatmul, a, b); }

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Tensor y = product(Op::kLinear, x, weight);
  if (!bias.defined()) return y;
  require(bias.shape() == Shape{y.size(-1)}, "linear: the bias has shape {}, not [{}]", bias.shape(), y.size(-1));
  return y + cast(bias, y.dtype());
}

}  // namespace mezzo
