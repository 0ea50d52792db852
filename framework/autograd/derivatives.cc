// gradients(): a backward pass whose own ops go on the tape.

#include <algorithm>

#include <map>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/autograd/tape_pass.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

Tensor attached(const Tensor& kept, const std::shared_ptr<Node>& entry) {
  if (!kept.defined()) return {};
  require_unchanged(kept);
  Tensor handle = kept.detach();
  handle.impl().node = entry;
  handle.impl().provenance.unchecked = false;
  return handle;
}

Tensor recorded_sum(const Tensor& a, const Tensor& b, DType dtype) {
  const MapWatch watch{is_unchecked(a), is_unchecked(b)};
  return record("add", OverflowCheck::kWatches, pointwise({{Op::kAdd}, watch}, {a, b}, a.shape(), dtype), {a, b},
                [](Gradients& gradients) {
                  gradients.pass_on(0);
                  gradients.pass_on(1);
                });
}

}  // namespace

class DerivativePass final : public TapePass {
 public:
  DerivativePass(const Tensor& output, const std::vector<Tensor>& inputs)
      : TapePass(*output.impl().node,
                 [&inputs](const Node& node) {
                   return std::ranges::any_of(inputs, [&](const Tensor& input) {
                     return input.defined() && input.impl().node.get() == &node;
                   });
                 }),
        output_(output),
        inputs_(inputs) {}

  bool is_recorded() const override { return true; }

  // Undefined for an input that the output does not depend on.
  std::vector<Tensor> run(const Tensor& seed) {
    std::vector<Tensor> results(inputs_.size());
    uint64_t oldest = end_of_tape();
    for (const Tensor& input : inputs_)
      oldest = std::min(oldest, requires_grad(input) ? input.impl().node->sequence : oldest);
    send(output_.impl().node, seed);
    while (!waiting_.empty()) {
      const auto [node, gradient] = waiting_.extract(std::prev(waiting_.end())).mapped();
      for (size_t i = 0; i < inputs_.size(); ++i) {
        if (inputs_[i].defined() && inputs_[i].impl().node == node) results[i] = gradient;
      }
      if (!goes_through(*node) || node->sequence <= oldest) continue;
      node->recompute ? send(node->recompute().impl().node, gradient) : run(node, gradient);
    }
    return results;
  }

 private:
  void send(const std::shared_ptr<Node>& node, Tensor gradient) {
    if (gradient.dtype() != node->dtype) gradient = recorded_cast(gradient, node->dtype);
    const auto [place, is_first] = waiting_.try_emplace(node->sequence, node, gradient);
    if (!is_first) place->second.second = recorded_sum(place->second.second, gradient, node->dtype);
  }

  // Its ops have the types and the site of the op that they differentiate.
  void run(const std::shared_ptr<Node>& node, const Tensor& dy) {
    Context& context = thread_context();
    const Scoped label(context.work, {node->layer, node->op, true, true});
    const Scoped site(context.site, node->site);
    Gradients gradients(node, dy, *this);
    {
      const NoGrad until_it_starts_recording;
      const Scoped spares_what_is_kept(context.execution, options);
      context.execution.fuse = false;
      run_backward_function(*node, node->backward, gradients);
    }
    context.work.backward = false;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      if (!gradients.wanted(i) || !gradients.get(i).defined()) continue;
      send(node->inputs[i], gradients.is_recorded_ ? gradients.get(i) : dead_end(*node, dy, gradients.get(i)));
    }
  }

  static Tensor dead_end(const Node& node, const Tensor& dy, const Tensor& result) {
    join_side_branch(result.device());
    std::vector<Tensor> sources = {dy};
    for (const auto& input : node.inputs) sources.push_back(attached(result, input));
    return record(node.op, OverflowCheck::kSpreads, copy_of(result), sources,
                  [name = layer_and_op(node.layer, node.op)](Gradients&) {
                    fail("backward: {} cannot be differentiated twice, and the loss depends on its gradient", name);
                  });
  }

  const Tensor& output_;
  const std::vector<Tensor>& inputs_;
  std::map<uint64_t, std::pair<std::shared_ptr<Node>, Tensor>> waiting_;

 public:
  const ExecutionOptions options = execution();
};

bool Gradients::start_recording() {
  if (!pass_.is_recorded()) return false;
  Context& context = thread_context();
  context.recording = is_recorded_ = true;
  context.work.backward = false;
  context.execution = static_cast<DerivativePass&>(pass_).options;
  return true;
}

Tensor Gradients::input(size_t index, const Tensor& kept) const { return attached(kept, node_->inputs.at(index)); }

Tensor Gradients::output(const Tensor& kept) const { return attached(kept, node_); }

void Gradients::set_as(const std::vector<Tensor>& kept,
                       const std::function<Tensor(const std::vector<Tensor>&)>& simpler, const Tensor& dy) {
  // Entries of their own, since one input may be another, or lie behind it.
  std::vector<Tensor> inputs(kept.size());
  std::vector<Tensor> goals(kept.size());
  for (size_t i = 0; i < kept.size(); ++i) {
    if (!kept[i].defined()) continue;
    inputs[i] =
        record("view", OverflowCheck::kCarries, kept[i], {input(i, kept[i])}, [](Gradients& own) { own.pass_on(0); });
    if (wanted(i)) goals[i] = inputs[i];
  }
  const Tensor result = simpler(inputs);
  if (requires_grad(result)) std::ranges::copy(DerivativePass(result, goals).run(dy), of_inputs_.begin());
}

void Gradients::set_linear(size_t input, const LinearMap& back, const LinearMap& forth) {
  if (wanted(input))
    set(input, start_recording() ? record_linear(node_->op, of_output_, back, forth) : back(of_output_));
}

void Gradients::pass_on(size_t input) {
  start_recording();
  set(input, of_output_);
}

Tensor record_linear(std::string_view op, const Tensor& x, const LinearMap& map, const LinearMap& transposed) {
  const Tensor y = [&] {
    const NoGrad no_grad;
    return map(x.detach());
  }();
  return record(op, OverflowCheck::kMakes, y, {x},
                [back = transposed, forth = map](Gradients& gradients) { gradients.set_linear(0, back, forth); });
}

std::vector<Tensor> gradients(const Tensor& output, const std::vector<Tensor>& inputs, const Tensor& seed) {
  for (size_t i = 0; i < inputs.size(); ++i)
    require(requires_grad(inputs[i]), "gradients: input {} is on no tape; give it to require_grad() before it is used",
            i);
  Context& context = thread_context();
  const bool is_recorded = context.recording;
  const Scoped recording(context.recording, true);
  const Scoped<const PrecisionPolicy*> no_policy(context.policy, nullptr);
  const Tensor start = checked_seed("gradients", output, seed);
  std::vector<Tensor> results = DerivativePass(output, inputs).run(start);
  for (size_t i = 0; i < results.size(); ++i) {
    require(results[i].defined(), "gradients: the output does not depend on input {}", i);
    if (!is_recorded) results[i] = results[i].detach();
  }
  return results;
}

}  // namespace mezzo
