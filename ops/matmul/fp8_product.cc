#include "mezzo/ops/matmul/fp8_product.h"

#include "mezzo/framework/tensor/stand_in.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/patterns.h"
#include "mezzo/ops/matmul/fp8_kernels.h"

namespace mezzo {
namespace {

// One tensor of a site, on its way to FP8.
struct Fp8Copies {
  Fp8Copies(const Fp8Site& of, Fp8Tensor tensor, const Tensor& values, int64_t width)
      : site(of),
        which(tensor),
        matrix(values),
        columns(width),
        inverse_scale(Tensor::empty({}, DType::kFloat32, values.device())),
        sightings(of.scales ? of.scales->sightings
                            : Tensor::zeros({sizeof(Fp8Sighting)}, DType::kUInt8, values.device())) {}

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
            sightings.data<Fp8Sighting>() + place,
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
  Tensor sightings;
  Tensor straight;
  Tensor transposed;
  bool had_first_turn = false;
};

Tensor run_casts(const std::vector<Fp8Copies>& all) {
  if (all.empty()) return {};
  return dispatch(all.front().matrix.device(), [&](auto backend) {
    std::vector<Fp8Job> jobs;
    jobs.reserve(all.size());
    for (const Fp8Copies& each : all) jobs.push_back({each.cast(), each.matrix, each.had_first_turn});
    return cast_to_fp8(backend, jobs);
  });
}

// The transpose of an input that the backward pass of the op behind it may yet write, in FP8 or as a stand-in.
struct PendingTranspose final : Deferred {
  explicit PendingTranspose(Fp8Copies of) : copies(std::move(of)) {}
  Fp8Copies with_room() const {
    Fp8Copies result = copies;
    result.want(true);
    return result;
  }
  Tensor compute() const override {
    const Fp8Copies result = with_room();
    run_casts({result});
    return result.transposed;
  }

  Fp8Copies copies;
};

struct PendingFp8Product final : Producer {
  Tensor compute() const override {
    materialize(a.bytes);
    materialize(b.bytes);
    Tensor out = room();
    dispatch(out.device(), [&](auto backend) { multiply_fp8(backend, a, b, out, bias); });
    return out;
  }
  bool compute_checked(const Tensor& result) const override { return compute_forward(result, Op::kRelu, nullptr); }
  bool awaits_stand_in() const override {
    return std::ranges::any_of(std::array{a.bytes, b.bytes}, [](const Tensor& bytes) {
      const auto waiting = recipe_of<PendingTranspose>(bytes);
      return waiting && any_recipe_of(waiting->copies.matrix);
    });
  }

  // It also fulfils `result`. False if it cannot.
  bool compute_forward(const Tensor& result, Op activation, const Fp8Copies* activated) const {
    if (!can_activate(false)) return false;
    const Tensor x = room();
    run(activation, x, activated, nullptr);
    fulfil(result, x);
    return true;
  }

  // Returns the partial sums of `gated`; undefined if it cannot.
  Tensor compute_backward(const Activation& slope, const Fp8Copies& gated) const {
    if (!can_activate(true)) return {};
    const auto waiting = transposed_input.defined() ? recipe_of<PendingTranspose>(transposed_input) : nullptr;
    const auto activation = waiting ? activation_of(waiting->copies.matrix) : std::nullopt;
    if (!activation || activation->op != slope.op || activation->x.impl().storage != slope.x.impl().storage)
      return run(slope.op, slope.x, nullptr, &gated);
    const Fp8Copies activated = waiting->with_room();
    Tensor partial_sums = run(slope.op, slope.x, &activated, &gated);
    fulfil(transposed_input, activated.transposed);
    return partial_sums;
  }

  Fp8Rows a{};
  Fp8Rows b{};
  Tensor bias;
  Shape shape;
  Tensor transposed_input;  // for an input's gradient: what the weight's gradient waits for

 private:
  Tensor room() const { return Tensor::empty(shape, DType::kFloat16, a.bytes.device()); }

  bool can_activate(bool backward) const {
    bool can = false;
    if_cuda(a.bytes.device(), [&](auto cuda) { can = has_activating_fp8_kernel(cuda, problem_of(a, b)); });
    return can && a.format.is_e4m3() != backward && b.format.is_e4m3();
  }

  Tensor run(Op activation, const Tensor& x, const Fp8Copies* activated, const Fp8Copies* gated) const {
    for (const Tensor& operand : {a.bytes, b.bytes, x}) materialize(operand);
    const auto label = as_its_op();
    const WorkScope scope(x.device());
    const auto cast_of = [](const Fp8Copies* copies) { return copies != nullptr ? copies->cast() : Fp8Cast{}; };
    Tensor partial_sums;
    if_cuda(x.device(), [&](auto cuda) {
      partial_sums = multiply_and_activate(cuda, {a, b, bias, activation, x, cast_of(activated), cast_of(gated)});
    });
    if (WorkWatcher* watcher = thread_context().watcher)
      watcher->note({problem_of(a, b).flops(), Math::kFp8, true, "Mezzo's warpgroup kernel: FP8 was asked for"});
    return partial_sums;
  }
};

Tensor product_in_fp8(const Fp8Rows& a, const Fp8Rows& b, const Shape& shape, bool waits, const Tensor& bias = {},
                      const Tensor& transposed_input = {}) {
  auto recipe = std::make_shared<PendingFp8Product>();
  std::tie(recipe->a, recipe->b, recipe->shape) = std::tie(a, b, shape);
  std::tie(recipe->bias, recipe->transposed_input) = std::tie(bias, transposed_input);
  return waits ? defer(shape, DType::kFloat16, a.bytes.device(), std::move(recipe)) : recipe->compute();
}

// Whether the kernel that makes a product's input, or that input's activation, took the first turn of its cast.
bool start_in_producer(const Fp8Copies& input) {
  if (const auto norm = norm_behind(input.matrix, input.columns)) {
    const auto label = norm->as_its_op();
    const WorkScope scope(input.matrix.device());
    return norm->take_first_turn(input.cast());
  }
  const auto activation = activation_of(input.matrix);
  const auto product = activation && !activation->dy.defined() ? recipe_of<PendingFp8Product>(activation->x) : nullptr;
  return product && product->compute_forward(activation->x, activation->op, &input);
}

// The partial sums of a gradient, if the kernel that makes it did the whole cast.
Tensor cast_in_producer(const Fp8Copies& gradient) {
  const auto slope = activation_of(gradient.matrix);
  const auto product = slope && slope->dy.defined() ? recipe_of<PendingFp8Product>(slope->dy) : nullptr;
  return product ? product->compute_backward(*slope, gradient) : Tensor();
}

bool runs_in_cast(const Tensor& matrix, int64_t columns) {
  return activation_of(matrix) || norm_behind(matrix, columns);
}

}  // namespace

// The rule is the same on every device, so that the CPU shows a GPU's numerics.
std::optional<Fp8Product> Fp8Product::choose(Op op, const LinearShape& sizes) {
  std::string_view drawback;
  // A vocabulary's logits are a step's largest tensor, and their gradient replaces them unless it needs copies.
  if (sizes.out > 16 * sizes.in) drawback = "its outputs are so many that copies of their gradient would cost memory";
  // On an H100, FP8 alone saves a seventh of a product with 768 x 768 weights, and a third with 768 x 2304.
  if (sizes.in * sizes.out < 1 << 20 || sizes.rows < 1024) drawback = "it is too small to gain from FP8";
  const bool fits = sizes.in % kFp8Multiple == 0 && sizes.out % kFp8Multiple == 0;
  std::optional<Fp8Site> site = choose_fp8(op, drawback, fits ? "" : "its widths are not multiples of 16");
  if (!site) return std::nullopt;
  return Fp8Product(*std::move(site), sizes, op == Op::kLinear);
}

// Both operands of each product need the summed axis innermost, which is why backward takes the transposes.
Tensor Fp8Product::forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape) const {
  if (!runs_in_cast(x, sizes_.in)) materialize(x);
  Fp8Copies input(site_, Fp8Tensor::kInput, x, sizes_.in);
  Fp8Copies weight(site_, Fp8Tensor::kWeight, w, w.size(1));
  const Fp8Rows a = input.want(false);
  const Fp8Rows b = weight.want(!is_linear_);
  input.had_first_turn = start_in_producer(input);
  run_casts({input, weight});
  note_checked(x);
  input.show_watcher();
  weight.show_watcher();
  return product_in_fp8(a, b, shape, may_defer(x) || may_defer(w), bias);
}

Tensor Fp8Product::kept_of(const Tensor& x) const {
  Tensor kept = stand_in_for(x);
  if (!runs_in_cast(kept, sizes_.in)) return kept;
  // The recipe alone, so that nothing fills the stand-in.
  Tensor own = make_unfilled(kept.shape(), kept.dtype(), kept.device());
  own.impl().storage->deferred = any_recipe_of(kept);
  return own;
}

Fp8Product::Backward Fp8Product::backward(const Tensor& dy, const Tensor& x, const Tensor& w,
                                          const Shape& shape_of_x) const {
  if (!x.defined() && !w.defined()) return {};
  Fp8Copies gradient(site_, Fp8Tensor::kGradient, dy, sizes_.out);
  const Fp8Rows dy_by_row = w.defined() ? gradient.want(false) : Fp8Rows{};
  const Fp8Rows dy_by_output = x.defined() ? gradient.want(true) : Fp8Rows{};
  Backward result{.partial_sums = cast_in_producer(gradient)};
  std::vector<Fp8Copies> casts;
  if (!result.partial_sums.defined()) casts.push_back(gradient);

  Fp8Rows x_by_input{};
  const bool x_waits = x.defined() && any_recipe_of(x) && !norm_behind(x, sizes_.in);
  if (x_waits) {
    const Fp8Copies input(site_, Fp8Tensor::kInput, x, sizes_.in);
    x_by_input = {defer(input.shape_of(true), DType::kUInt8, x.device(), std::make_shared<PendingTranspose>(input)),
                  input.inverse_scale, e4m3()};
  } else if (x.defined()) {
    x_by_input = casts.emplace_back(site_, Fp8Tensor::kInput, x, sizes_.in).want(true);
  }
  Fp8Rows w_by_input{};
  if (w.defined()) w_by_input = casts.emplace_back(site_, Fp8Tensor::kWeight, w, w.size(1)).want(is_linear_);
  if (const Tensor sums = run_casts(casts); sums.defined()) result.partial_sums = sums;
  gradient.show_watcher();

  if (w.defined())
    result.dx = product_in_fp8(dy_by_row, w_by_input, shape_of_x, true, {}, x_waits ? x_by_input.bytes : Tensor());
  if (!x.defined()) return result;
  result.dw = is_linear_ ? product_in_fp8(dy_by_output, x_by_input, {sizes_.out, sizes_.in}, x_waits)
                         : product_in_fp8(x_by_input, dy_by_output, {sizes_.in, sizes_.out}, x_waits);
  return result;
}

}  // namespace mezzo
