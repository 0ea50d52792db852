#include "mezzo/ops/lstm/lstm.h"

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/lstm/kernels.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/shape/broadcast.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// `count` steps of a tensor whose first axis is time.
Tensor steps_of(const Tensor& all, int64_t first, int64_t count) {
  return all.alias({count * all.size(1), all.size(2)}, first * all.size(1) * all.size(2));
}

// Only the hidden state's GEMM waits for the step before. The others are one GEMM over all steps.
class Sequence {
 public:
  // x is [steps, batch, in], and the hidden size a multiple of 8.
  Sequence(const Tensor& x, LstmWeights weights, const LstmState& first, bool tf32)
      : x_(x),
        weights_(std::move(weights)),
        steps_(x.size(0)),
        recurrent_{x.size(1), first.hidden.size(1), kGates * first.hidden.size(1), tf32},
        of_inputs_{steps_ * recurrent_.rows, x.size(2), recurrent_.out, tf32},
        gates_(run_gemm(of_inputs_.forward(), x, weights_.of_input, {steps_, recurrent_.rows, recurrent_.out})),
        hidden_(history_from(first.hidden)),
        cells_(history_from(first.cell)) {
    for (int64_t t = 0; t < steps_; ++t) {
      const Tensor gates = steps_of(gates_, t, 1);
      const LstmStep step{gates,
                          run_gemm(recurrent_.forward(), steps_of(hidden_, t, 1), weights_.of_hidden, gates.shape()),
                          weights_.bias,
                          steps_of(cells_, t, 1),
                          steps_of(cells_, t + 1, 1),
                          steps_of(hidden_, t + 1, 1)};
      dispatch(x.device(), [&](auto backend) { lstm_step(backend, step); });
    }
  }

  Tensor output() const { return steps_of(hidden_, 1, steps_).alias({steps_, recurrent_.rows, recurrent_.in}); }
  Tensor last_cell() const { return steps_of(cells_, steps_, 1); }

  // The inputs are x, the three weights, and the first state. An undefined `of_last_cell` is zeros.
  void send_back(const Tensor& of_last_cell, Gradients& gradients) const {
    const Device device = x_.device();
    const Shape state{recurrent_.rows, recurrent_.in};
    const Tensor of_gates = empty_like(gates_);
    const Tensor of_cell =
        of_last_cell.defined() ? copy_of(of_last_cell) : Tensor::zeros(state, DType::kFloat32, device);
    Tensor of_hidden = Tensor::zeros(state, x_.dtype(), device);
    for (int64_t t = steps_ - 1; t >= 0; --t) {
      const LstmStepBack step{
          steps_of(gates_, t, 1),  steps_of(cells_, t, 1), steps_of(gradients.of_output(), t, 1), of_hidden, of_cell,
          steps_of(of_gates, t, 1)};
      dispatch(device, [&](auto backend) { lstm_step_back(backend, step); });
      if (t > 0 || gradients.wanted(4))
        of_hidden = run_gemm(recurrent_.input_gradient(), step.of_gates, weights_.of_hidden, state);
    }

    LinearShape of_states = recurrent_;
    of_states.rows *= steps_;
    if (gradients.wanted(0))
      gradients.set(0, run_gemm(of_inputs_.input_gradient(), of_gates, weights_.of_input, x_.shape()));
    if (gradients.wanted(1))
      gradients.set(1, run_gemm(of_inputs_.weight_gradient(), of_gates, x_, weights_.of_input.shape()));
    if (gradients.wanted(2))
      gradients.set(
          2, run_gemm(of_states.weight_gradient(), of_gates, steps_of(hidden_, 0, steps_), weights_.of_hidden.shape()));
    if (gradients.wanted(3)) gradients.set(3, sum_to_shape(of_gates, weights_.bias.shape()));
    gradients.set(4, of_hidden);
    gradients.set(5, of_cell);
  }

 private:
  Tensor history_from(const Tensor& first) const {
    Tensor all = Tensor::empty({steps_ + 1, first.size(0), first.size(1)}, first.dtype(), first.device());
    dispatch(first.device(), [&](auto backend) { convert(backend, first, steps_of(all, 0, 1)); });
    return all;
  }

  Tensor x_;
  LstmWeights weights_;
  int64_t steps_;
  LinearShape recurrent_;
  LinearShape of_inputs_;
  Tensor gates_;
  Tensor hidden_;
  Tensor cells_;
};

// The tape has one output for each op. So the last cell hangs behind the output, and hands its gradient over.
LstmResult run_on_tape(const Tensor& x, const LstmWeights& weights, const LstmState& first, bool tf32) {
  name_work(name_of(Op::kLstm));
  const Sequence sequence(x, weights, first, tf32);
  const auto of_last_cell = std::make_shared<Tensor>();
  const Tensor output =
      record(name_of(Op::kLstm), OverflowCheck::kMakes, sequence.output(),
             {x, weights.of_input, weights.of_hidden, weights.bias, first.hidden, first.cell},
             [sequence, of_last_cell](Gradients& gradients) { sequence.send_back(*of_last_cell, gradients); });
  const Tensor cell = record(name_of(Op::kLstm), OverflowCheck::kSpreads, copy_of(sequence.last_cell()), {output},
                             [of_last_cell, shape = output.shape(), dtype = output.dtype()](Gradients& gradients) {
                               *of_last_cell = gradients.of_output();
                               gradients.set(0, Tensor::zeros(shape, dtype, of_last_cell->device()));
                             });
  return {output, {select(output, 0, -1), cell}};
}

void check(const Tensor& x, const LstmWeights& weights, const LstmState& first) {
  const Shape& recurrent = weights.of_hidden.shape();
  require(x.rank() == 3 && recurrent.size() == 2 && recurrent[0] == kGates * recurrent[1] &&
              weights.of_input.shape() == Shape{recurrent[0], x.size(2)},
          "lstm: shapes {}, {} and {} must be [batch, steps, in], [4 * hidden, in] and [4 * hidden, hidden]", x.shape(),
          weights.of_input.shape(), recurrent);
  require(x.size(1) > 0 && weights.of_input.numel() > 0, "lstm: shapes {} and {} must have a step and a unit",
          x.shape(), weights.of_input.shape());
  const auto check_optional = [&](std::string_view name, const Tensor& tensor, const Shape& shape) {
    if (!tensor.defined()) return;
    require(tensor.shape() == shape && is_floating(tensor.dtype()) && tensor.device() == x.device(),
            "lstm: the {} must be floating-point {} on {}, not {} {} on {}", name, shape, x.device().name(),
            name_of(tensor.dtype()), tensor.shape(), tensor.device().name());
  };
  check_optional("bias", weights.bias, {recurrent[0]});
  check_optional("hidden state", first.hidden, {x.size(0), recurrent[1]});
  check_optional("cell", first.cell, {x.size(0), recurrent[1]});
}

}  // namespace

// Units that are added as padding have zero weights, and stay 0.
LstmResult lstm(const Tensor& x, const LstmWeights& weights, const LstmState& first) {
  if (is_graph_read()) {
    const std::vector<Tensor> all =
        as_node({"lstm", {x, weights.of_input, weights.of_hidden, weights.bias, first.hidden, first.cell}}, [&] {
          const LstmResult result = lstm(x, weights, first);
          return std::vector{result.output, result.last.hidden, result.last.cell};
        });
    return {all[0], {all[1], all[2]}};
  }
  const OpTypes types = types_for(Op::kLstm, {x, weights.of_input, weights.of_hidden});
  check(x, weights, first);
  const int64_t batch = x.size(0);
  const int64_t hidden = weights.of_hidden.size(1);
  if (batch == 0) {
    const auto nothing = [&](const Shape& shape, DType dtype) {
      return record_constant(name_of(Op::kLstm), shape, dtype, {x});
    };
    return {nothing({0, x.size(1), hidden}, types.output),
            {nothing({0, hidden}, types.output), nothing({0, hidden}, DType::kFloat32)}};
  }
  const int64_t padded = round_up(hidden, kTensorCoreMultiple);
  const auto pad_gates = [&](const Tensor& weight, int64_t columns) {
    const Tensor gates = reshape(cast(weight, types.input), {kGates, hidden, -1});
    return reshape(resize_matrices(gates, padded, columns, types.input), {kGates * padded, columns});
  };
  const auto pad_rows = [&](const Tensor& given, const Shape& shape, DType dtype) {
    return given.defined() ? resize_rows(given, {hidden, padded}, shape, dtype)
                           : Tensor::zeros(shape, dtype, x.device());
  };
  const auto crop = [&](const Tensor& result) {
    Shape shape = result.shape();
    shape.back() = hidden;
    return resize(result, shape, result.dtype());
  };

  const auto [output, last] = run_on_tape(
      transpose(cast(x, types.input), 0, 1),
      {pad_gates(weights.of_input, x.size(2)), pad_gates(weights.of_hidden, padded),
       pad_rows(weights.bias, {kGates * padded}, DType::kFloat32)},
      {pad_rows(first.hidden, {batch, padded}, types.input), pad_rows(first.cell, {batch, padded}, DType::kFloat32)},
      types.tf32);
  return {crop(transpose(output, 0, 1)), {crop(last.hidden), crop(last.cell)}};
}

}  // namespace mezzo
