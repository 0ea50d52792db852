#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/lstm/gru.h"
#include "mezzo/ops/lstm/lstm.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// One direction of a recurrent node, with the gates in ONNX's order. The state is the hidden one, and an LSTM's cell.
struct Direction {
  std::vector<Tensor> gates_of(const Tensor& all, int axis) const { return split(all, of_hidden.size(1), axis); }

  Tensor reordered(const Tensor& all, std::initializer_list<size_t> order) const {
    std::vector<Tensor> parts;
    for (const std::vector<Tensor> gates = gates_of(all, 0); const size_t gate : order) parts.push_back(gates[gate]);
    return concatenate(parts, 0);
  }

  Tensor x;  // [batch, steps, in]
  Tensor of_input;
  Tensor of_hidden;
  Tensor input_bias;
  Tensor hidden_bias;
  Tensor peepholes;
  std::vector<Tensor> state;
};

using State = std::vector<Tensor>;

State lstm_step(const NodeCall&, const Direction& own, const Tensor& given) {
  std::vector<Tensor> gates = own.gates_of(given + linear(own.state[0], own.of_hidden, own.hidden_bias), 1);
  const auto gate = [&](size_t i, const Tensor& cell) {
    return sigmoid(own.peepholes.defined() ? gates[i] + own.gates_of(own.peepholes, 0).at(i) * cell : gates[i]);
  };
  const Tensor cell = gate(2, own.state[1]) * own.state[1] + gate(0, own.state[1]) * tanh(gates[3]);
  return {gate(1, cell) * tanh(cell), cell};
}

State gru_step(const NodeCall& call, const Direction& own, const Tensor& projected) {
  const Tensor& hidden = own.state[0];
  const std::vector<Tensor> given = own.gates_of(projected, 1);
  const std::vector<Tensor> gates = own.gates_of(linear(hidden, own.of_hidden, own.hidden_bias), 1);
  const Tensor reset = sigmoid(given[1] + gates[1]);
  const Tensor candidate =
      tanh(given[2] + (call.flag("linear_before_reset") ? reset * gates[2]
                                                        : linear(reset * hidden, own.gates_of(own.of_hidden, 0)[2],
                                                                 own.gates_of(own.hidden_bias, 0)[2])));
  return {candidate + sigmoid(given[0] + gates[0]) * (hidden - candidate)};
}

bool uses_relu(const NodeCall& call) {
  const onnx::Attribute* given = call.node.attribute("activations");
  return given != nullptr && std::ranges::count(given->texts(), "Relu") == given->texts_size();
}

State rnn_step(const NodeCall& call, const Direction& own, const Tensor& given) {
  const Tensor total = given + linear(own.state[0], own.of_hidden, own.hidden_bias);
  return {uses_relu(call) ? relu(total) : tanh(total)};
}

struct Cell {
  State (*step)(const NodeCall&, const Direction&, const Tensor&);
  int64_t gates;
  std::vector<std::string> activations;
};

// Returns the outputs, [batch, steps, hidden], and leaves the last state in `own`.
Tensor run_direction(const NodeCall& call, const Cell& cell, Direction& own, bool is_reversed) {
  const int64_t steps = own.x.size(1);
  const bool has_lengths = call.has(4) && call[4].number() != static_cast<float>(steps);
  const auto turned = [&](const Tensor& x) { return is_reversed ? flip(x, {1}) : x; };
  if (!has_lengths && cell.step == lstm_step && !own.peepholes.defined()) {
    const auto as_ours = [&](const Tensor& all) { return own.reordered(all, {0, 2, 3, 1}); };
    const auto [output, last] =
        lstm(turned(own.x), {as_ours(own.of_input), as_ours(own.of_hidden), as_ours(own.input_bias + own.hidden_bias)},
             {own.state[0], own.state[1]});
    own.state = {last.hidden, last.cell};
    return turned(output);
  }
  if (!has_lengths && cell.step == gru_step && call.flag("linear_before_reset")) {
    const auto as_ours = [&](const Tensor& all) { return own.reordered(all, {1, 0, 2}); };
    const auto [output, last] =
        gru(turned(own.x),
            {as_ours(own.of_input), as_ours(own.of_hidden), as_ours(own.input_bias), as_ours(own.hidden_bias)},
            own.state[0]);
    own.state = {last};
    return turned(output);
  }
  const Tensor projected = linear(own.x, own.of_input, own.input_bias);
  std::vector<Tensor> outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t step = is_reversed ? steps - 1 - i : i;
    const State next = cell.step(call, own, select(projected, 1, step));
    const Tensor goes_on = has_lengths ? unsqueeze(call[4].plain(), 1) > static_cast<float>(step) : Tensor();
    for (size_t part = 0; part < next.size(); ++part)
      own.state[part] = has_lengths ? where(goes_on, next[part], own.state[part]) : next[part];
    outputs[step] = has_lengths ? where(goes_on, next[0], 0) : next[0];
  }
  return stack(outputs, 1);
}

void check_cell(const NodeCall& call, const Cell& cell) {
  const onnx::Attribute* given = call.node.attribute("activations");
  for (int i = 0; given != nullptr && i < given->texts_size(); ++i)
    require(given->texts(i) == cell.activations[i % cell.activations.size()] || (cell.gates == 1 && uses_relu(call)),
            "Mezzo lacks its activation {:?}", given->texts(i));
  require(call.node.attribute("clip") == nullptr && !call.flag("input_forget"),
          "Mezzo lacks its clip and its input_forget");
  require(call[0].rank() == 3 && call[1].rank() == 3 && call[2].rank() == 3 && call[2].size(2) > 0 &&
              call[2].size(1) == cell.gates * call[2].size(2) && call[1].size(1) == call[2].size(1) &&
              (!call.has(7) || call[7].numel() == 3 * call[2].size(0) * call[2].size(2)),
          "its input {} and weights {} and {} do not match", call[0].shape(), call[1].shape(), call[2].shape());
}

OnnxValues recurrent_value(const NodeCall& call, const Cell& cell) {
  check_cell(call, cell);
  const int kind = call.choice("direction", {"forward", "reverse", "bidirectional"});
  const int of_directions = call.flag("layout") ? 1 : 0;  // the axis, in a state
  const Tensor x = call[0].dense(call.flag("layout") ? AxisOrder{0, 1, 2} : AxisOrder{1, 0, 2});
  std::vector<Tensor> outputs;
  std::vector<State> last(cell.gates == 4 ? 2 : 1);
  for (int64_t direction = 0; direction < (kind == 2 ? 2 : 1); ++direction) {
    const auto part = [&](size_t input, int axis, const Shape& of_zeros) {
      return call.has(input) ? select(call[input].plain(), axis, direction)
                             : Tensor::zeros(of_zeros, DType::kFloat32, call.device);
    };
    const int64_t width = call[2].size(1);
    const std::vector<Tensor> biases = split(part(3, 0, {2 * width}), {width, width}, 0);
    Direction own{x, part(1, 0, {}), part(2, 0, {}), biases[0], biases[1], call.has(7) ? part(7, 0, {}) : Tensor()};
    for (size_t i = 0; i < last.size(); ++i)
      own.state.push_back(cast(part(5 + i, of_directions, {x.size(0), call[2].size(2)}), DType::kFloat32));
    outputs.push_back(run_direction(call, cell, own, kind == 1 || direction == 1));
    for (size_t i = 0; i < last.size(); ++i) last[i].push_back(own.state[i]);
  }
  OnnxValues results = {{stack(outputs, 2), call.flag("layout") ? AxisOrder{0, 1, 2, 3} : AxisOrder{2, 0, 1, 3}}};
  for (const State& states : last) results.emplace_back(stack(states, of_directions));
  return results;
}

}  // namespace

OnnxOps recurrent_ops() {
  using Call = const NodeCall&;
  return {
      {"LSTM", {[](Call call) { return recurrent_value(call, {lstm_step, 4, {"Sigmoid", "Tanh", "Tanh"}}); }, 8, 3}},
      {"GRU", {[](Call call) { return recurrent_value(call, {gru_step, 3, {"Sigmoid", "Tanh"}}); }, 6, 2}},
      {"RNN", {[](Call call) { return recurrent_value(call, {rnn_step, 1, {"Tanh"}}); }, 6, 2}},
  };
}

}  // namespace mezzo
