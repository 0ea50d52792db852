#include "mezzo/ops/row_norm/row_norm.h"

#include "mezzo/framework/amp/layer_sites.h"
#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/runtime/replay_check.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/stand_in.h"
#include "mezzo/ops/elementwise/patterns.h"
#include "mezzo/ops/row_norm/checks.h"
#include "mezzo/ops/row_norm/kernels.h"
#include "mezzo/ops/row_norm/onnx_form.h"
#include "mezzo/ops/shape/broadcast.h"

namespace mezzo {
namespace {

bool holds_rows(const Tensor& x) { return x.device().is_cuda() && can_hold_rows(x.size(-1)); }

// It runs an epilogue that is pending on its input. Held rows may have a cast in place of `out`.
void run_norm(RowNorm norm, const Tensor& out, const Fp8Cast& cast = {}) {
  const Tensor x = norm.x;
  if (!holds_rows(x)) return dispatch(x.device(), [&](auto backend) { normalize_rows(backend, norm, out); });
  EpiloguePass before = epilogue_of(x).value_or(EpiloguePass());
  if (before.x.defined()) before.out = norm.x = empty_like(x);
  const WorkScope scope(x.device());
  if_cuda(x.device(), [&](auto cuda) { normalize_held_rows(cuda, norm, before, out, cast); });
  note_checked(x);
  if (any_recipe_of(x)) fulfil(x, before.out);
}

// What both directions share.
struct NormState {
  void run_into(const Tensor& out, const Fp8Cast& cast = {}) {
    const auto pending = on_tape ? epilogue_of(norm.x) : std::nullopt;
    if (pending && pending->epilogue.gain.defined() && !pending->epilogue.shift.defined())
      branch = {pending->x, pending->epilogue.gain};
    run_norm(norm, out, cast);
    has_run = true;
  }

  Tensor run(DType dtype) {
    Tensor out = Tensor::empty(norm.x.shape(), dtype, norm.x.device());
    run_into(out);
    return out;
  }

  void send_back(Gradients& gradients) {
    if (!has_run) run_norm(norm, empty_like(norm.x));
    const RowGradients work{before_widening(gradients.of_output()), gradients.earlier(0), empty_like(norm.x),
                            stand_in.claim()};
    gradients.set_total(0, holds_rows(norm.x) ? in_one_pass(work, gradients) : in_steps(work, gradients));
  }

  Tensor in_one_pass(RowGradients work, Gradients& gradients) const {
    const int64_t width = norm.x.size(-1);
    if (branch.x.defined() && norm.x.dtype() == DType::kFloat32 && is_half(work.dy.dtype()) &&
        work.dy.dtype() == branch.x.dtype() && width <= kWidestWithBranch)
      work.branch = {branch.x, branch.gain, empty_like(branch.x)};
    const WorkScope scope(norm.x.device());
    Tensor parts;
    if_cuda(norm.x.device(), [&](auto cuda) { parts = send_held_rows_back(cuda, norm, work); });
    const Tensor totals = sum_to_shape(parts, {parts.size(1), width});
    gradients.set(1, totals.view({width}));
    gradients.set(2, totals.view({width}, width));
    if (parts.size(1) == 2) return work.dx;
    const Tensor sums = work.branch.sums = totals.view({1, parts.size(1) - 2, width}, 2 * width);
    return work.branch.x.defined() ? with_gain_taken(work.dx, work.branch) : with_sums(work.dx, sums);
  }

  Tensor in_steps(const RowGradients& work, Gradients& gradients) const {
    const int64_t width = norm.x.size(-1);
    dispatch(norm.x.device(), [&](auto backend) {
      row_norm_gradient(backend, norm, work.dy, work.dx);
      if (work.earlier.defined()) add_tensors(backend, work.earlier, work.dx, work.dx);
      if (work.normalized.defined()) normalize_rows(backend, norm, work.normalized);
      if (!gradients.wanted(1)) return;
      const int64_t count = std::min<int64_t>(ceil_div(norm.x.numel() / width, 16), 1024);
      const Tensor parts = Tensor::empty({count, width}, DType::kFloat32, norm.x.device());
      row_norm_weight_parts(backend, norm, work.dy, parts);
      gradients.set(1, sum_to_shape(parts, {width}));
    });
    if (gradients.wanted(2)) gradients.set(2, sum_to_shape(work.dy, {width}));
    return work.dx;
  }

  RowNorm norm;
  bool on_tape = false;
  bool has_run = false;
  StandIn stand_in;
  // Of the input's epilogue. That gain's backward pass is likely to read dx next.
  ThroughGain branch;
};

// A norm that waits to see whether its reader wants fewer bits, or that stands in for its result. That is unchecked in
// any type.
class PendingRowNorm final : public RowNormRecipe {
 public:
  PendingRowNorm(std::shared_ptr<NormState> state, DType dtype) : state_(std::move(state)), dtype_(dtype) {}

  static void offer_stand_in(const std::shared_ptr<NormState>& state, const Tensor& result) {
    if (state->on_tape) state->stand_in.offer(result, std::make_shared<PendingRowNorm>(state, result.dtype()));
  }

  Tensor compute() const override { return state_->run(dtype_); }
  Tensor compute_as(const Tensor&, DType dtype) const override {
    if (dtype_ != DType::kFloat32) return {};
    const auto label = as_its_op();
    const bool is_first = !narrow_.defined();
    if (is_first || narrow_.dtype() != dtype) narrow_ = state_->run(dtype);
    // Beside an FP32 stream, L2 has no room to hide backward's extra write. So that pays only for larger results.
    if (is_first && narrow_.numel() >= execution().recompute_from / 2) offer_stand_in(state_, narrow_);
    return lazy_copy(narrow_);
  }

  NormalizedRows rows() const override {
    const RowNorm& norm = state_->norm;
    return {norm.x, norm.weight, norm.bias, norm.scales};
  }
  bool take_first_turn(const Fp8Cast& cast) const override {
    if (state_->has_run) return false;
    state_->run_into({}, cast);
    return true;
  }

 private:
  std::shared_ptr<NormState> state_;
  DType dtype_;
  mutable Tensor narrow_;  // for a second reader
};

bool may_be_cast_to_fp8(const Tensor& x) {
  return x.dtype() == DType::kFloat16 && holds_rows(x) &&
         precision_by(thread_context().policy, precision_of(Op::kLinear)).first == Precision::kFp8;
}

Tensor normalize(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  if (is_tracing()) return traced(normalize, onnx_form::normalize, op, input, weight, bias, epsilon);
  const OpTypes types = types_for(op, {input});
  const Device device = input.device();
  check_norm(op, input, weight, bias, epsilon);
  if (input.numel() == 0) return record_constant(name_of(op), input.shape(), types.output, {input, weight, bias});
  const int64_t width = input.size(-1);
  const Tensor x = cast(input, types.input);
  const auto state = std::make_shared<NormState>(
      NormState{{{op, static_cast<float>(width), epsilon},
                 x.detach(),
                 weight,
                 bias,
                 Tensor::empty({input.numel() / width, sizeof(RowScale)}, DType::kUInt8, device)},
                is_recording(x) || is_recording(weight)});
  const bool is_wide = x.dtype() == DType::kFloat32;
  const bool waits = (is_wide || may_be_cast_to_fp8(x)) && may_defer(x);
  const Tensor out = waits ? defer_like(x, std::make_shared<PendingRowNorm>(state, x.dtype())) : state->run(x.dtype());
  if (!(waits && is_wide)) PendingRowNorm::offer_stand_in(state, out);
  return record(name_of(op), Sight::kSpreads, out, {x, weight, bias},
                [state](Gradients& gradients) { state->send_back(gradients); });
}

}  // namespace

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, float epsilon) {
  return normalize(Op::kLayerNorm, x, weight, bias, epsilon);
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, float epsilon) {
  return normalize(Op::kRmsNorm, x, weight, {}, epsilon);
}

Tensor l2_normalize(const Tensor& x, float epsilon) { return normalize(Op::kL2Normalize, x, {}, {}, epsilon); }

void check_norm(Op op, const Tensor& input, const Tensor& weight, const Tensor& bias, float epsilon) {
  const Device device = input.device();
  require(input.rank() >= 1, "{}: a scalar has no axis to take it over", name_of(op));
  require(epsilon > 0 && std::isnormal(epsilon), "{}: epsilon must be above 0, not {}", name_of(op), epsilon);
  note_host_values(epsilon);
  const int64_t width = input.size(-1);
  for (const Tensor& vector : {weight, bias}) {
    if (!vector.defined()) continue;
    require(vector.shape() == Shape{width} && vector.dtype() == DType::kFloat32 && vector.device() == device,
            "{}: for an input of shape {} on {}, weight and bias must be fp32 [{}] there, not {} {} on {}", name_of(op),
            input.shape(), device.name(), width, name_of(vector.dtype()), vector.shape(), vector.device().name());
  }
}

}  // namespace mezzo
