#include "mezzo/ops/matmul/fp8/gemms.h"

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/tensor/tensor_impl.h"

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

// A by-product of an input, for the next layers that read it. It holds while a pending GEMM has the bytes, and so
// never from one step to the next.
struct CastInput {
  std::weak_ptr<Storage> bytes;
  Shape shape;
  Tensor inverse_scale;
  std::weak_ptr<Fp8Rows> transposed;
};

GemmTask task_in_fp8(const Fp8Operands& operands, const Shape& shape, Transposes stands_for) {
  Gemm problem = problem_of(operands);
  problem.transpose_a = stands_for.a;
  problem.transpose_b = stands_for.b;
  return {.problem = problem, .a = operands.a.bytes, .b = operands.b.bytes, .shape = shape, .fp8 = operands};
}

Fp8Rows transposed_columns(const Fp8Rows& of, int64_t first, int64_t count) {
  const Tensor bytes =
      Tensor::empty({count, round_up(of.bytes.size(0), kFp8Multiple)}, DType::kUInt8, of.bytes.device());
  dispatch(bytes.device(), [&](auto backend) { transpose_fp8(backend, of.bytes, first, bytes); });
  return {bytes, of.inverse_scale, of.format};
}

GemmTask weight_gradient(const Fp8Operands& operands) {
  return task_in_fp8(operands, {operands.a.bytes.size(0), operands.b.bytes.size(0)}, {.a = true});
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

// The rule is the same on every device, so that the CPU shows a GPU's numerics.
std::optional<Fp8Gemms> Fp8Gemms::choose(Op op, const LinearShape& sizes) {
  // On an H100, FP8 alone saves a seventh of a GEMM with 768 x 768 weights, and a third with 768 x 2304.
  const std::string_view drawback =
      sizes.in * sizes.out < 1 << 20 || sizes.rows < 1024 ? "it is too small to gain from FP8" : "";
  const bool fits = sizes.in % kFp8Multiple == 0 && sizes.out % kFp8Multiple == 0;
  std::optional<Fp8Site> site = choose_fp8(op, drawback, fits ? "" : "its widths are not multiples of 16");
  if (!site) return std::nullopt;
  return Fp8Gemms(*std::move(site), sizes, op == Op::kLinear);
}

bool Fp8Gemms::take_frozen(const Tensor& weight) {
  const Context& context = thread_context();
  const auto keeper = weight.impl().storage->keeper.lock();
  if (!keeper || !execution().fuse || context.fp8_watcher != nullptr || context.observer != nullptr) return false;
  const std::vector<Tensor> kept = keeper->made_once(weight, [&](const Tensor& low) {
    Fp8Copies copies({}, Fp8Tensor::kWeight, low, weight.size(1));
    copies.want(false);
    run_casts({copies});
    return std::vector{copies.straight, copies.inverse_scale};
  });
  if (!kept.empty()) frozen_ = {kept[0].alias(weight.shape()), kept[1], e4m3()};
  return frozen_.has_value();
}

Fp8Rows Fp8Gemms::straight_input(const Tensor& x, std::vector<Fp8Copies>& casts) {
  const Shape shape{sizes_.rows, sizes_.in};
  const CastInput* earlier = thread_context().fp8_watcher == nullptr ? by_product_of<CastInput>(x) : nullptr;
  if (const auto bytes = earlier != nullptr && earlier->shape == shape ? earlier->bytes.lock() : nullptr) {
    transposed_input_ = earlier->transposed.lock();
    return {tensor_on(bytes, 0, shape, DType::kUInt8), earlier->inverse_scale, e4m3()};
  }
  if (!runs_in_cast(x, sizes_.in)) materialize(x);
  Fp8Copies& input = casts.emplace_back(site_, Fp8Tensor::kInput, x, sizes_.in);
  Fp8Rows rows = input.want(false);
  input.had_first_turn = fused(Fp8InputCall{input, frozen_ && thread_context().recording});
  transposed_input_ = std::make_shared<Fp8Rows>();
  if (x.impl().storage->keeper.expired())
    attach(x, CastInput{rows.bytes.impl().storage, shape, rows.inverse_scale, transposed_input_});
  return rows;
}

Fp8Rows Fp8Gemms::transposed_input(const Tensor& x, std::vector<Fp8Copies>& casts) const {
  Fp8Rows own{};
  Fp8Rows& rows = transposed_input_ ? *transposed_input_ : own;
  if (rows.bytes.defined()) return rows;
  const auto prologue = fused(Fp8PrologueCall{x, sizes_.in});
  if (!node_of(x) || (prologue && std::holds_alternative<NormalizedRows>(*prologue)))
    return rows = casts.emplace_back(site_, Fp8Tensor::kInput, x, sizes_.in).want(true);
  const Fp8Copies input(site_, Fp8Tensor::kInput, x, sizes_.in);
  const Tensor bytes = add_node(make_node(Fp8TransposeTask{input}, input.shape_of(true), DType::kUInt8, x.device(),
                                          {.gains_by_waiting = [x] { return node_of(x) != nullptr; }}));
  expect_read(bytes);
  return rows = {bytes, input.inverse_scale, e4m3()};
}

Fp8Rows Fp8Gemms::weight(const Tensor& w, bool transposed, std::vector<Fp8Copies>& casts) const {
  if (frozen_) return transposed ? transposed_columns(*frozen_, 0, w.size(1)) : *frozen_;
  Fp8Copies& copies = casts.emplace_back(site_, Fp8Tensor::kWeight, w, w.size(1));
  if (is_linear_) copies.rows = sizes_.out;  // with any padding
  return copies.want(transposed);
}

// Both operands of each GEMM need the summed axis innermost, which is why backward takes the transposes.
GemmTask Fp8Gemms::forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape) {
  std::vector<Fp8Copies> casts;
  const Fp8Operands operands{straight_input(x, casts), weight(w, !is_linear_, casts)};
  run_casts(casts);
  note_checked(x);
  std::ranges::for_each(casts, &Fp8Copies::show_watcher);
  GemmTask task = task_in_fp8(operands, shape, {.b = is_linear_});
  task.bias = bias;
  return task;
}

Tensor Fp8Gemms::kept_of(const Tensor& x) const {
  const Tensor kept = saved_for_backward(x);
  return runs_in_cast(kept, sizes_.in) ? second_result(kept) : kept;
}

void Fp8Gemms::plan_gradient(const Tensor& y, bool of_x, bool of_w) const {
  if (of_x || of_w) attach(y, Fp8GradientPlan{site_, sizes_.out, of_x, of_w});
}

const Fp8Copies* Fp8Gemms::earlier_cast(const Tensor& dy) const {
  const Fp8Copies* copies = by_product_of<Fp8Copies>(dy);
  return copies != nullptr && copies->site.site == site_.site && copies->columns == sizes_.out ? copies : nullptr;
}

bool Fp8Gemms::takes_pending(const Tensor& dy) const {
  if (earlier_cast(dy) == nullptr && thread_context().fp8_watcher == nullptr) fused(Fp8GradientsCall{dy});
  return earlier_cast(dy) != nullptr || runs_in_cast(dy, sizes_.out);
}

GemmTask Fp8Gemms::input_gradient(const Fp8Operands& dy_and_w, const Shape& shape_of_x) const {
  return task_in_fp8(dy_and_w, shape_of_x, {.b = !is_linear_});
}

// A vocabulary's logits are a step's largest tensor, so only a block of their gradient is transposed at a time.
std::optional<Fp8Gemms::Backward> Fp8Gemms::backward_as_last_reader(const Tensor& dy, const Tensor& x, const Tensor& w,
                                                                    const Shape& shape_of_x) const {
  if (!is_linear_ || thread_context().fp8_watcher != nullptr) return std::nullopt;
  const std::optional<Fp8Rows> gradient = fused(Fp8LastReadCall{dy, sizes_.out});
  if (!gradient) return std::nullopt;
  std::vector<Fp8Copies> casts;
  const Fp8Rows x_by_input = x.defined() ? transposed_input(x, casts) : Fp8Rows{};
  Fp8Rows w_by_input = w.defined() ? weight(w, true, casts) : Fp8Rows{};
  run_casts(std::exchange(casts, {}));
  Backward result;
  if (w.defined()) result.dx = input_gradient({*gradient, std::exchange(w_by_input, {})}, shape_of_x).compute();
  if (!x.defined()) return result;
  result.dw = Tensor::empty({sizes_.out, sizes_.in}, DType::kFloat16, dy.device());
  const int64_t blocks = ceil_div(dy.numel(), std::max<int64_t>(16 * execution().recompute_from, 1));
  for (int64_t first = 0, width = round_up(ceil_div(sizes_.out, blocks), 256); first < sizes_.out; first += width) {
    const int64_t count = std::min(width, sizes_.out - first);
    weight_gradient({transposed_columns(*gradient, first, count), x_by_input})
        .compute_in_turn(result.dw.alias({count, sizes_.in}, first * sizes_.in));
  }
  return result;
}

Fp8Gemms::Backward Fp8Gemms::backward(const Tensor& dy, const Tensor& x, const Tensor& w,
                                      const Shape& shape_of_x) const {
  if (!x.defined() && !w.defined()) return {};
  const Fp8Copies* earlier = earlier_cast(dy);
  const bool is_cast = earlier != nullptr && (earlier->straight.defined() || !w.defined()) &&
                       (earlier->transposed.defined() || !x.defined());
  const Fp8Copies gradient =
      is_cast ? *earlier : Fp8GradientPlan{site_, sizes_.out, w.defined(), x.defined()}.copies_of(dy);
  const Fp8Rows dy_by_row = gradient.rows_of(false);
  const Fp8Rows dy_by_output = gradient.rows_of(true);
  Backward result{.partial_sums = is_cast ? Tensor() : fused(Fp8GradientCall{gradient})};
  std::vector<Fp8Copies> casts;
  if (!is_cast && !result.partial_sums.defined()) casts.push_back(gradient);
  const Fp8Rows x_by_input = x.defined() ? transposed_input(x, casts) : Fp8Rows{};
  const Fp8Rows w_by_input = w.defined() ? weight(w, is_linear_, casts) : Fp8Rows{};
  if (const Tensor sums = run_casts(casts); sums.defined()) result.partial_sums = sums;
  gradient.show_watcher();

  if (w.defined()) result.dx = add_gemm(input_gradient({dy_by_row, w_by_input}, shape_of_x));
  if (!x.defined()) return result;
  const GemmTask dw =
      weight_gradient(is_linear_ ? Fp8Operands{dy_by_output, x_by_input} : Fp8Operands{x_by_input, dy_by_output});
  result.dw = node_of(x_by_input.bytes) ? add_gemm(dw) : dw.compute();
  return result;
}

}  // namespace mezzo
