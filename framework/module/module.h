#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

class ModelState;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// A site that was widened because FP16 could not hold its values.
struct Promotion {
  std::string layer;
  std::string op;
  Precision precision = Precision::kFp32;
  int64_t step = 0;   // from 1
  std::string model;  // empty unless it is another than the one that trains

  bool operator==(const Promotion&) const = default;
};

// A layer, or a network of them. Register the parts as members are initialised, and override forward():
//
//   Conv2d& conv = add("conv", Conv2d(3, 16, 3));
class Module {
 public:
  Module();
  Module(Module&&) = default;
  Module& operator=(Module&&) = delete;
  virtual ~Module() = default;

  // forward(), under this module's precision and name.
  Tensor operator()(const Tensor& x);
  // Any other work, likewise: for a module that takes several inputs.
  Tensor call(const std::function<Tensor()>& work);
  // operator() with `work` in place of forward(). A module that recomputes keeps it, so it must capture by value.
  Tensor call(const Tensor& x, const std::function<Tensor(const Tensor&)>& work);

  // Moves the model to the device, and sets the precision of every layer. Call it on the whole model, before making an
  // optimizer. A parameter that none trains takes only the memory of the copy that ops read.
  void to(Device device, Precision precision = Precision::kFp16);
  // What blame calls this model in a step that runs several.
  void set_name(const std::string& name);
  Device device() const { return device_; }
  Precision precision() const;

  // After to(): another precision for every op in this module and all below it, or for one op in them.
  void set_precision(Precision precision);
  void set_precision(Op op, Precision precision);
  // Each op that has run in this module and all below it, with its types and their reason.
  std::vector<Site> sites() const;
  std::vector<Promotion> promotions() const;

  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const { return training_; }

  // The parameters of this module and all below it get no gradient and no update, and its batch norms use their running
  // statistics and keep them. It may change between any two steps.
  void freeze(bool frozen = true);
  void unfreeze() { freeze(false); }
  bool is_frozen() const { return frozen_; }
  // One parameter alone, as with requires_grad_(). Batch norms go on as they were.
  void set_frozen(const Tensor& parameter, bool frozen);

  // Trades time for memory: operator() keeps only its input for backward, and runs again there, with the same random
  // draws and without changing a buffer twice. So forward() must depend on nothing that changes in between.
  void recompute(bool recomputes = true);

  // The FP32 masters, under dotted names such as "layer1.0.conv1.weight". A tied one is listed once.
  std::vector<NamedTensor> parameters() const;
  // Running statistics, and whatever else was given to add_buffer().
  std::vector<NamedTensor> buffers() const;
  // For each further name of a tied parameter or buffer, the one that it is listed under.
  std::map<std::string, std::string> tied_names() const;
  int64_t parameter_count() const;

  // The dotted name within the outermost module; empty for that one.
  const std::string& path() const;
  // The module at a dotted name below this one. Throws InvalidInput if there is none.
  Module& layer(std::string_view name);
  // Calls `work` on this module and all below it, parents first.
  void visit(const std::function<void(Module&)>& work);
  void visit(const std::function<void(const Module&)>& work) const;

  // A hook sees this module's output, and returns what is passed on. It lasts as long as its handle.
  using Hook = std::function<Tensor(const Tensor&)>;
  using HookHandle = std::shared_ptr<const Hook>;
  [[nodiscard]] HookHandle on_output(Hook hook);
  // Likewise for the input of operator().
  [[nodiscard]] HookHandle on_input(Hook hook);

  // Not part of the API. Null before to(), and for a layer.
  const std::shared_ptr<ModelState>& store() const;
  // Not part of the API: whether to() has been called.
  bool has_moved() const { return state_ != nullptr; }
  // Not part of the API: the checksum of each parameter that mark_as_base() has seen.
  std::map<const TensorImpl*, uint64_t> base_checksums;

 protected:
  virtual Tensor forward(const Tensor& x) = 0;

  template <std::derived_from<Module> Layer>
  Layer& add(const std::string& name, Layer layer) {
    return static_cast<Layer&>(adopt(name, std::make_unique<Layer>(std::move(layer))));
  }
  // To tie weights, pass a tensor that is a parameter already.
  Tensor add_parameter(const std::string& name, const Tensor& initial);
  // The same for a convolution's weight, [out, height, width, in], which files hold in PyTorch's layout.
  Tensor add_filter(const std::string& name, const Tensor& initial);
  // State that is changed in place, in forward() or call(). The optimizer undoes the change when it skips the step.
  Tensor add_buffer(const std::string& name, const Tensor& initial);

 private:
  friend class Transaction;
  struct Settings;
  using Hooks = std::vector<std::weak_ptr<const Hook>>;

  HookHandle add_hook(Hooks& hooks, Hook hook);
  Tensor run_for_recomputation(const Tensor& x, const std::function<Tensor(const Tensor&)>& work);
  void change_policy(const std::function<void(PrecisionPolicy&)>& change, std::string_view op);
  Module& adopt(const std::string& name, std::unique_ptr<Module> child);
  void claim_name(const std::string& name);
  void collect(std::vector<NamedTensor> Module::* kind, const std::string& prefix,
               std::vector<NamedTensor>& into) const;
  std::vector<NamedTensor> distinct(std::vector<NamedTensor> Module::* kind) const;

  std::shared_ptr<Settings> settings_;
  std::string name_;
  std::vector<std::string> names_;
  std::vector<std::pair<std::string, std::unique_ptr<Module>>> children_;
  std::vector<NamedTensor> parameters_;
  std::vector<NamedTensor> buffers_;
  Hooks input_hooks_;
  Hooks output_hooks_;
  std::shared_ptr<ModelState> state_;
  Device device_;
  bool training_ = true;
  bool frozen_ = false;
};

}  // namespace mezzo
