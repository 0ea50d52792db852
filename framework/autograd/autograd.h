#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Makes a tensor a leaf: backward() adds its gradient to an FP32 total. Returns the same tensor.
Tensor require_grad(Tensor tensor);
bool requires_grad(const Tensor& tensor);
// A leaf's total.
Tensor grad(const Tensor& leaf);

// Sends `seed`, or 1 for a scalar, back from `output` to the leaves. This uses up the tape.
void backward(const Tensor& output, const Tensor& seed = {});

// The gradient of `output`, times `seed`, for each of `inputs`: leaves, or any tensors on the way. No total changes,
// and the tape stays. The results are on the tape themselves, so a loss may be made of them. backward() then names any
// op on the way that cannot be differentiated twice.
std::vector<Tensor> gradients(const Tensor& output, const std::vector<Tensor>& inputs, const Tensor& seed = {});

// Within its scope, ops record nothing.
class [[nodiscard]] NoGrad {
 public:
  NoGrad();

 private:
  Scoped<bool> scoped_;
};

using LinearMap = std::function<Tensor(const Tensor&)>;

// What an op's backward function reads and fills in. Inputs are numbered as they were given to record().
class Gradients {
 public:
  Gradients(std::shared_ptr<struct Node> node, Tensor of_output, class TapePass& pass);

  const Tensor& of_output() const { return of_output_; }
  bool wanted(size_t input) const;
  // Nothing reads a leaf's gradient before backward() ends, so it may be computed on the side branch.
  bool is_leaf(size_t input) const;
  // Ignored if not wanted. It is never changed in place, so one tensor may serve several inputs.
  void set(size_t input, Tensor gradient) { of_inputs_.at(input) = std::move(gradient); }
  const Tensor& get(size_t input) const { return of_inputs_.at(input); }

  // What other ops have sent that input so far, for a kernel that can add to it; undefined if there is nothing.
  Tensor earlier(size_t input) const;
  // As set(), for a gradient that includes that.
  void set_total(size_t input, Tensor total);

  // The rest lets gradients() differentiate an op twice.
  // Whether that is what is asked. If so, ops are recorded from here on, and the function must compute with them alone.
  bool start_recording();
  // What the function has kept of an input or of the output, back in its place on the tape.
  Tensor input(size_t index, const Tensor& kept) const;
  Tensor output(const Tensor& kept) const;
  // Sets the gradients of the first inputs as those of `simpler`, which does the op's work with other ops.
  void set_as(const std::vector<Tensor>& kept, const std::function<Tensor(const std::vector<Tensor>&)>& simpler,
              const Tensor& dy);
  // For an op that is linear in that input, in either kind of pass. `back` is the transpose of `forth`.
  void set_linear(size_t input, const LinearMap& back, const LinearMap& forth);
  // Likewise, where the gradient is the output's.
  void pass_on(size_t input);

 private:
  friend class DerivativePass;

  std::shared_ptr<Node> node_;
  Tensor of_output_;
  std::vector<Tensor> of_inputs_;
  TapePass& pass_;
  bool is_recorded_ = false;
};

// Puts `output` on the tape as the result of `op`, if any input needs a gradient, and returns it. Inputs may be
// undefined. The tape hangs on a new handle, so `backward` may hold `output`.
Tensor record(std::string_view op, Tensor output, const std::vector<Tensor>& inputs,
              std::function<void(Gradients&)> backward);

// For the result of an op of your own, as record() returned it: an inf or NaN in it, or in the gradient that reaches
// it, skips the step, whatever is done with it next. Leave it out for an op that makes a mask of -inf.
Tensor watch_overflow(const Tensor& result);

// Whether record() would put an op with this input on the tape.
bool is_recording(const Tensor& input);

// The path of the innermost module that is running on this thread.
std::string& current_layer();

}  // namespace mezzo
