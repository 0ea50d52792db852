#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/elementwise/fp8_cast.h"
#include "mezzo/ops/matmul/fp8/gemms.h"
#include "mezzo/ops/matmul/fp8/task.h"
#include "mezzo/ops/matmul/task.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

GemmTask task_of(const Gemm& problem, const Tensor& a, const Tensor& b, const Shape& shape, const Tensor& bias = {}) {
  return {problem, a.detach(), b.detach(), shape, bias};
}

Tensor with_zeros_after(const Tensor& x, const Shape& shape) {
  const OpInterior interior;
  return resize_rows(x, {x.numel(), numel_of(shape)}, shape, x.dtype());
}

// A gradient in rows of that length, with zeros at their ends. A cross-entropy's comes so.
Tensor in_padded_rows(const Tensor& dy, int64_t length) {
  if (length == dy.size(-1)) return dy;
  const View view = view_of(dy);
  if (view.rest_is_zero && pitch_of(view) == length) return view.base;
  return resize(dy, {dy.numel() / dy.size(-1), length}, dy.dtype());
}

// y = x * w + bias. linear's weight is stored transposed; matmul's is not.
struct Affine {
  void record_gradients(Gradients& gradients) const {
    const int64_t out = gradients.of_output().size(-1);
    const Tensor dy = reshape(gradients.of_output(), {-1, out});
    if (gradients.wanted(0)) {
      const Tensor low = fp8 ? cast(w, DType::kFloat16) : w;
      const Tensor weight = gradients.input(1, transposed ? low.alias({out, sizes.in}) : low);
      gradients.set(0, reshape(transposed ? matmul(dy, weight) : linear(dy, weight), shape_of_x));
    }
    if (gradients.wanted(1)) {
      const Tensor rows = reshape(gradients.input(0, x.alias(shape_of_x)), {-1, sizes.in});
      gradients.set(1, transposed ? matmul(transpose(dy, 0, 1), rows) : matmul(transpose(rows, 0, 1), dy));
    }
    if (gradients.wanted(2)) gradients.set(2, sum_along(dy, 0));
  }

  void send_back(Gradients& gradients) const {
    if (gradients.start_recording()) return record_gradients(gradients);
    const Tensor dy = in_padded_rows(gradients.of_output(), sizes.out);
    const int64_t out = gradients.of_output().size(-1);
    const auto send_to_weight = [&](const Tensor& dw) {
      gradients.set(1, out == sizes.out ? dw : dw.alias({out, sizes.in}));
    };
    if (fp8) {
      const Fp8Gemms::Backward result = backward_in_fp8(gradients, dy);
      if (gradients.wanted(0)) gradients.set(0, result.dx);
      if (gradients.wanted(1)) send_to_weight(result.dw);
      return;
    }
    send_to_bias(gradients, dy);
    materialize(dy);
    const bool wants_both = transposed && out == sizes.out && gradients.wanted(0) && gradients.wanted(1);
    if (const auto both = wants_both ? fused(LinearGradientsCall{sizes, dy, x, w}) : std::nullopt) {
      gradients.set(0, both->first.alias(shape_of_x));
      return send_to_weight(both->second);
    }
    if (gradients.wanted(0)) gradients.set(0, input_gradient(dy));
    if (!gradients.wanted(1)) return;
    expect_read(x);
    send_to_weight(weight_gradient(dy, gradients.is_leaf(1)));
  }

  void send_to_bias(Gradients& gradients, const Tensor& dy) const {
    if (gradients.wanted(2)) gradients.set(2, summed(dy, {sizes.out}).alias({gradients.of_output().size(-1)}));
  }

  Fp8Gemms::Backward backward_in_fp8(Gradients& gradients, const Tensor& dy) const {
    const Fp8Gemms& gemms = fp8.value();
    const Tensor for_dw = gradients.wanted(1) ? x : Tensor();
    const Tensor for_dx = gradients.wanted(0) ? w : Tensor();
    // Padded rows are read by the view of their starts.
    const Storage& given = *gradients.of_output().impl().storage;
    const Storage& rows = *dy.impl().storage;
    if (!gradients.wanted(2) && given.readers == 0 && rows.readers <= (&rows != &given ? 1 : 0)) {
      if (auto result = gemms.backward_as_last_reader(dy, for_dw, for_dx, shape_of_x)) return *std::move(result);
    }
    // A cast that computes dy as it loads gives its sums too.
    const bool cast_comes_first = gemms.takes_pending(dy);
    if (!cast_comes_first) {
      send_to_bias(gradients, dy);
      materialize(dy);
    }
    Fp8Gemms::Backward result = gemms.backward(dy, for_dw, for_dx, shape_of_x);
    with_sums(dy, {result.partial_sums});
    if (cast_comes_first) send_to_bias(gradients, dy);
    if (for_dw.defined() && !runs_in_cast(x, sizes.in)) expect_read(x);
    return result;
  }

  Tensor input_gradient(const Tensor& dy) const {
    Gemm problem = sizes.input_gradient();
    problem.transpose_b = !transposed;
    return add_gemm(task_of(problem, dy, w, shape_of_x));
  }

  Tensor weight_gradient(const Tensor& dy, bool is_of_leaf) const {
    Gemm problem = sizes.weight_gradient();
    if (!transposed) std::swap(problem.rows, problem.columns);
    GemmTask task = task_of(problem, transposed ? dy : x, transposed ? x : dy, w.shape());
    // A larger one fills the GPU by itself.
    constexpr double kMostFlopsAside = 1e9;
    task.is_aside = is_of_leaf && problem.flops() <= kMostFlopsAside;
    return add_gemm(task);
  }

  LinearShape sizes;
  bool transposed;
  Shape shape_of_x;
  Tensor x;
  Tensor w;
  std::optional<Fp8Gemms> fp8;
};

// Many outputs that are no such multiple, as a vocabulary's, stay in padded rows, where a cross-entropy reads them.
int64_t padded_length(int64_t outputs, int64_t multiple) {
  constexpr int64_t kMany = 256;
  return outputs >= kMany && outputs % multiple != 0 ? round_up(outputs, 64) : outputs;
}

Tensor product(Op op, const Tensor& input, const Tensor& weight, const Tensor& given_bias = {}) {
  const bool transposed = op == Op::kLinear;
  const OpTypes types = types_for(op, {input, weight});
  require(input.rank() >= 1 && weight.rank() == 2 && input.size(-1) == weight.size(transposed ? 1 : 0),
          "{}: shapes {} and {} do not match; they must be {}", name_of(op), input.shape(), weight.shape(),
          transposed ? "[..., in] and [out, in]" : "[..., inner] and [inner, columns]");
  Shape result = input.shape();
  const int64_t outputs = result.back() = weight.size(transposed ? 0 : 1);
  Tensor bias;
  if (given_bias.defined()) {
    require(given_bias.shape() == Shape{outputs} && given_bias.device() == input.device(),
            "linear: the bias has shape {} on {}, not [{}] on {}", given_bias.shape(), given_bias.device().name(),
            outputs, input.device().name());
    bias = cast(given_bias, types.input);
  }
  if (input.numel() == 0 || weight.numel() == 0) {
    const Tensor zeros = record_constant(name_of(op), result, types.output, {input, weight});
    return bias.defined() ? zeros + bias : zeros;
  }
  const Tensor x = cast(input, types.input);
  Affine affine{{input.numel() / input.size(-1), input.size(-1), outputs, types.tf32}, transposed, x.shape()};
  int64_t& length = affine.sizes.out;
  if (transposed) length = padded_length(outputs, kFp8Multiple);
  affine.fp8 = Fp8Gemms::choose(op, affine.sizes);
  const bool is_frozen_in_fp8 = affine.fp8 && length == outputs && affine.fp8->take_frozen(weight);
  const Tensor w = affine.w = is_frozen_in_fp8 ? weight : cast(weight, types.input);
  if (!affine.fp8) materialize(x);
  if (!is_frozen_in_fp8) materialize(w);
  if (!affine.fp8)
    length = transposed && is_half(x.dtype()) && may_defer(x) ? padded_length(outputs, kTensorCoreMultiple) : outputs;
  Gemm forward = affine.sizes.forward();
  forward.transpose_b = transposed;
  const auto task = [&](const Shape& shape, const Tensor& shifts) {
    return affine.fp8 ? affine.fp8->forward(x, affine.w, shifts, shape) : task_of(forward, x, affine.w, shape, shifts);
  };
  Tensor y;
  if (length != outputs) {
    if (!affine.fp8) affine.w = with_zeros_after(w, {length, affine.sizes.in});
    const Tensor shifts = bias.defined() ? with_zeros_after(bias, {length}) : bias;
    y = settled(tensor_of(start_of_rows(task({forward.rows, length}, shifts).compute(), result)), {x});
  } else {
    y = may_defer(x) || may_defer(w) ? add_gemm(task(result, bias)) : task(result, bias).compute();
  }
  if (affine.fp8 && length == outputs && !is_recording(bias))
    affine.fp8->plan_gradient(y, is_recording(x), is_recording(w));
  if (is_recording(w)) affine.x = affine.fp8 ? affine.fp8->kept_of(x) : saved_for_backward(x);
  return record(name_of(op), OverflowCheck::kSpreads, y, {x, w, bias},
                [affine](Gradients& gradients) { affine.send_back(gradients); });
}

Tensor matmul_of_batches(const Tensor& left, const Tensor& right) {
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
  choose_fp8(Op::kMatmul, "", "a batch of products has no FP8 form");
  const auto whole = [&](const Tensor& x) {
    Shape shape = *batch;
    shape.insert(shape.end(), {x.size(-2), x.size(-1)});
    return expand(cast(x, types.input), shape);
  };
  const Tensor a = whole(left);
  const Tensor b = whole(right);
  name_work(name_of(Op::kMatmul));
  if (Tensor result = fused(BatchedMatmulCall{a, b}); result.defined()) return result;
  Shape shape = a.shape();
  shape.back() = b.size(-1);
  const auto node = make_node(BatchedGemmTask{a, b, types.tf32}, shape, a.dtype(), a.device(), {Laziness::kAnyOps});
  return record(name_of(Op::kMatmul), OverflowCheck::kSpreads, settled(add_node(node), {a, b}), {a, b},
                [a, b, types](Gradients& gradients) {
                  const Tensor& dy = gradients.of_output();
                  if (gradients.start_recording()) {
                    if (gradients.wanted(0)) gradients.set(0, matmul(dy, transpose(gradients.input(1, b), -1, -2)));
                    if (gradients.wanted(1)) gradients.set(1, matmul(transpose(gradients.input(0, a), -1, -2), dy));
                    return;
                  }
                  if (gradients.wanted(0)) gradients.set(0, batched_gemm(dy, b, {.b = true}, types.tf32));
                  if (gradients.wanted(1)) gradients.set(1, batched_gemm(a, dy, {.a = true}, types.tf32));
                });
}

}  // namespace

Tensor run_gemm(const Gemm& problem, const Tensor& a, const Tensor& b, const Shape& shape, const Tensor& bias) {
  Tensor out = Tensor::empty(shape, a.dtype(), a.device());
  dispatch(a.device(), [&](auto backend) { gemm(backend, problem, a, b, out, bias); });
  return out;
}

Tensor batched_gemm(const Tensor& a, const Tensor& b, Transposes transposes, bool tf32) {
  const Gemm problem{a.size(transposes.a ? -1 : -2),
                     b.size(transposes.b ? -2 : -1),
                     a.size(transposes.a ? -2 : -1),
                     transposes.a,
                     transposes.b,
                     tf32,
                     a.numel() / a.size(-1) / a.size(-2)};
  Shape shape(a.shape().begin(), a.shape().end() - 2);
  shape.insert(shape.end(), {problem.rows, problem.columns});
  return run_gemm(problem, a, b, shape);
}

Tensor matmul(const Tensor& a, const Tensor& b) {
  if (is_graph_read()) return as_node({"matmul", {a, b}}, [&] { return matmul(a, b); });
  if (b.rank() > 2) return matmul_of_batches(a, b);
  if (b.rank() != 1) return product(Op::kMatmul, a, b);
  const DType dtype = types_for(Op::kMatmul, {a, b}).input;
  const Tensor column = product(Op::kMatmul, a, reshape(cast(b, dtype), {b.size(0), 1}));
  return reshape(column, Shape(a.shape().begin(), a.shape().end() - 1));
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  if (is_graph_read()) return as_node({"linear", {x, weight, bias}}, [&] { return linear(x, weight, bias); });
  return product(Op::kLinear, x, weight, bias);
}

}  // namespace mezzo
