#include "mezzo/ops/matmul/fp8/gemms.h"

#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/fp8/task.h"

namespace mezzo {
namespace {

Tensor run_casts(const std::vector<Fp8Copies>& all) {
  if (all.empty()) return {};
  return dispatch(all.front().matrix.device(), [&](auto backend) {
    std::vector<Fp8Job> jobs;
    jobs.reserve(all.size());
    for (const Fp8Copies& each : all)
      jobs.push_back(
          {each.cast(), each.matrix, each.had_first_turn, fused(Fp8PrologueCall{each.matrix, each.columns})});
    return cast_to_fp8(backend, jobs);
  });
}

bool waits_for_its_matrix(const Tensor& bytes) {
  const TaskOf<Fp8TransposeTask> transpose(bytes);
  return transpose && node_of(transpose->copies.matrix);
}

Tensor gemm_in_fp8(const Fp8Rows& a, const Fp8Rows& b, const Shape& shape, bool waits, const Tensor& bias = {},
                   const Tensor& transposed_input = {}) {
  const Fp8GemmTask task{a, b, bias, shape, transposed_input};
  if (!waits) return task.compute();
  const auto either_waits = [a, b] { return waits_for_its_matrix(a.bytes) || waits_for_its_matrix(b.bytes); };
  return add_node(make_node(task, shape, DType::kFloat16, a.bytes.device(), {.gains_by_waiting = either_waits}));
}

}  // namespace

Fp8Copies Fp8TransposeTask::with_room() const {
  Fp8Copies result = copies;
  result.want(true);
  return result;
}

Tensor Fp8TransposeTask::compute() const {
  const Fp8Copies result = with_room();
  run_casts({result});
  return result.transposed;
}

Tensor Fp8GemmTask::compute() const {
  materialize(a.bytes);
  materialize(b.bytes);
  Tensor out = Tensor::empty(shape, DType::kFloat16, a.bytes.device());
  dispatch(out.device(), [&](auto backend) { multiply_fp8(backend, a, b, out, bias); });
  return out;
}

// The rule is the same on every device, so that the CPU shows a GPU's numerics.
std::optional<Fp8Gemms> Fp8Gemms::choose(Op op, const LinearShape& sizes) {
  std::string_view drawback;
  // A vocabulary's logits are a step's largest tensor, and their gradient replaces them unless it needs copies.
  if (sizes.out > 16 * sizes.in) drawback = "its outputs are so many that copies of their gradient would cost memory";
  // On an H100, FP8 alone saves a seventh of a GEMM with 768 x 768 weights, and a third with 768 x 2304.
  if (sizes.in * sizes.out < 1 << 20 || sizes.rows < 1024) drawback = "it is too small to gain from FP8";
  const bool fits = sizes.in % kFp8Multiple == 0 && sizes.out % kFp8Multiple == 0;
  std::optional<Fp8Site> site = choose_fp8(op, drawback, fits ? "" : "its widths are not multiples of 16");
  if (!site) return std::nullopt;
  return Fp8Gemms(*std::move(site), sizes, op == Op::kLinear);
}

// Both operands of each GEMM need the summed axis innermost, which is why backward takes the transposes.
Tensor Fp8Gemms::forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape) const {
  if (!runs_in_cast(x, sizes_.in)) materialize(x);
  Fp8Copies input(site_, Fp8Tensor::kInput, x, sizes_.in);
  Fp8Copies weight(site_, Fp8Tensor::kWeight, w, w.size(1));
  const Fp8Rows a = input.want(false);
  const Fp8Rows b = weight.want(!is_linear_);
  input.had_first_turn = fused(Fp8InputCall{input});
  run_casts({input, weight});
  note_checked(x);
  input.show_watcher();
  weight.show_watcher();
  return gemm_in_fp8(a, b, shape, may_defer(x) || may_defer(w), bias);
}

Tensor Fp8Gemms::kept_of(const Tensor& x) const {
  const Tensor kept = saved_for_backward(x);
  return runs_in_cast(kept, sizes_.in) ? second_result(kept) : kept;
}

Fp8Gemms::Backward Fp8Gemms::backward(const Tensor& dy, const Tensor& x, const Tensor& w,
                                      const Shape& shape_of_x) const {
  if (!x.defined() && !w.defined()) return {};
  Fp8Copies gradient(site_, Fp8Tensor::kGradient, dy, sizes_.out);
  const Fp8Rows dy_by_row = w.defined() ? gradient.want(false) : Fp8Rows{};
  const Fp8Rows dy_by_output = x.defined() ? gradient.want(true) : Fp8Rows{};
  Backward result{.partial_sums = fused(Fp8GradientCall{gradient})};
  std::vector<Fp8Copies> casts;
  if (!result.partial_sums.defined()) casts.push_back(gradient);

  Fp8Rows x_by_input{};
  const auto prologue = x.defined() ? fused(Fp8PrologueCall{x, sizes_.in}) : std::nullopt;
  const bool is_norm = prologue && std::holds_alternative<NormalizedRows>(*prologue);
  const bool x_waits = node_of(x) && !is_norm;
  if (x_waits) {
    const Fp8Copies input(site_, Fp8Tensor::kInput, x, sizes_.in);
    x_by_input = {add_node(make_node(Fp8TransposeTask{input}, input.shape_of(true), DType::kUInt8, x.device())),
                  input.inverse_scale, e4m3()};
  } else if (x.defined()) {
    x_by_input = casts.emplace_back(site_, Fp8Tensor::kInput, x, sizes_.in).want(true);
  }
  Fp8Rows w_by_input{};
  if (w.defined()) w_by_input = casts.emplace_back(site_, Fp8Tensor::kWeight, w, w.size(1)).want(is_linear_);
  if (const Tensor sums = run_casts(casts); sums.defined()) result.partial_sums = sums;
  gradient.show_watcher();

  if (w.defined())
    result.dx = gemm_in_fp8(dy_by_row, w_by_input, shape_of_x, true, {}, x_waits ? x_by_input.bytes : Tensor());
  if (!x.defined()) return result;
  result.dw = is_linear_ ? gemm_in_fp8(dy_by_output, x_by_input, {sizes_.out, sizes_.in}, x_waits)
                         : gemm_in_fp8(x_by_input, dy_by_output, {sizes_.in, sizes_.out}, x_waits);
  return result;
}

}  // namespace mezzo
