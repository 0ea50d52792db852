#include "mezzo/framework/module/module.h"

#include <cxxabi.h>
#include <algorithm>
#include <optional>
#include <unordered_set>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/hash.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

std::string join_names(std::string_view outer, std::string_view inner) {
  return fmt::format("{}{}{}", outer, outer.empty() || inner.empty() ? "" : ".", inner);
}

Tensor through(const std::vector<std::weak_ptr<const Module::Hook>>& hooks, Tensor x) {
  for (const auto& entry : hooks) {
    if (const Module::HookHandle hook = entry.lock()) x = (*hook)(x);
  }
  return x;
}

std::string class_name_of(const Module& model) {
  const std::unique_ptr<char, decltype(&std::free)> whole(
      abi::__cxa_demangle(typeid(model).name(), nullptr, nullptr, nullptr), std::free);
  const std::string_view name = whole ? whole.get() : "Module";
  return std::string(name.substr(name.find_last_of(':', name.find('<')) + 1));
}

uint64_t code_of(const PrecisionPolicy& policy) {
  uint64_t code = fold_hash(policy.mode ? 1 + static_cast<uint64_t>(*policy.mode) : 0, policy.every_op);
  for (const auto& [op, precision] : policy.overrides) code = fold_hash(fold_hash(code, op), precision);
  return code;
}

}  // namespace

// What a recorded step builds in. It lies apart, because a module moves when it is added to another.
struct Module::Settings : LayerSites {
  enum Kind : uint8_t { kPolicy, kTraining, kFrozen, kHook, kRecomputes };

  void note(Kind kind, uint64_t before, uint64_t after) {
    revision->change(this, random_bits(kind, before), random_bits(kind, after));
  }

  std::shared_ptr<Revision> revision = std::make_shared<Revision>();  // the whole model's
  bool recomputes = false;
};

Module::Module() : settings_(std::make_shared<Settings>()) {}

Tensor Module::operator()(const Tensor& x) {
  return call(x, [this](const Tensor& input) { return forward(input); });
}

Tensor Module::call(const Tensor& input, const std::function<Tensor(const Tensor&)>& work) {
  const Tensor x = through(input_hooks_, input);
  const Context& context = thread_context();
  if (settings_->recomputes && state_ && context.recording && context.may_recompute)
    return run_for_recomputation(x, work);
  return call([&] { return work(x); });
}

void Module::recompute(bool recomputes) {
  settings_->note(Settings::kRecomputes, std::exchange(settings_->recomputes, recomputes), recomputes);
}

Tensor Module::call(const std::function<Tensor()>& work) {
  Context& context = thread_context();
  settings_->revision->watch();
  const bool is_outermost = state_ && context.model != state_.get() && !context.recomputing;
  if (is_outermost && context.model_watcher != nullptr) context.model_watcher->on_model(state_);
  if (state_ && (training_ || context.recording) && (is_outermost || !state_->step_is_open)) state_->open_step();
  context.casts_for_op = false;
  const PrecisionPolicy& policy = settings_->policy;
  const Scoped precision(context.policy, policy.mode || !policy.overrides.empty() ? &policy : context.policy);
  const Scoped layer(context.work.layer, path());
  const Scoped<LayerSites*> sites(context.sites, state_ ? settings_.get() : context.sites);
  const Scoped model(context.model, state_ ? state_.get() : context.model);
  const Scoped<const Draws*> draws(context.draws, state_ && !context.recomputing ? &state_->draws : context.draws);
  const uint64_t start = context.stamp;
  Tensor output = through(output_hooks_, work());
  // An overflow anywhere in the module counts against its output, even one that reached it by way of a buffer.
  if (!output.defined()) return output;
  Provenance& provenance = output.impl().provenance;
  if (std::ranges::any_of(provenance.ranges, [&](const StampRange& ops) { return ops.last >= start; }))
    provenance.include({start, context.stamp});
  if (is_outermost && context.model_watcher != nullptr) context.model_watcher->on_output(output);
  if (is_outermost && is_recording(output)) {
    std::erase_if(state_->outputs, [](const auto& entry) { return entry.expired(); });
    state_->outputs.push_back(output.impl().node);
  }
  return output;
}

Module::HookHandle Module::on_output(Hook hook) { return add_hook(output_hooks_, std::move(hook)); }
Module::HookHandle Module::on_input(Hook hook) { return add_hook(input_hooks_, std::move(hook)); }

Module::HookHandle Module::add_hook(Hooks& hooks, Hook hook) {
  std::erase_if(hooks, [](const auto& entry) { return entry.expired(); });
  const uint64_t number = Allocation::next_serial();
  settings_->note(Settings::kHook, 0, number);
  HookHandle handle(new Hook(std::move(hook)), [settings = settings_, number](const Hook* ended) {
    settings->note(Settings::kHook, number, 0);
    delete ended;
  });
  hooks.push_back(handle);
  return handle;
}

void Module::to(Device device, Precision precision) {
  require(path().empty(), "to: call it on the whole model, not on its layer {}", path());
  if (device.is_cuda()) require_precision(describe_gpu(device), precision);
  const auto state = ModelState::make(*this, device, storage_type(precision), settings_->revision);
  state->name = name_;
  state->class_name = class_name_of(*this);
  state->revision->raise();
  visit([&](Module& module) {
    if (module.state_) module.state_->abandoned = true;
    module.state_ = state;
    module.device_ = device;
    module.settings_->policy = {.mode = precision};
    module.settings_->sites.clear();
    module.settings_->place = std::ssize(state->layers);
    state->layers.push_back(module.settings_);
  });
  state->fp8 = std::make_shared<Fp8Scales>(std::ssize(state->layers), device);
  for (const auto& layer : state->layers) layer->fp8 = state->fp8;
  synchronize(device);  // so that another thread can take the model over
}

void Module::set_name(const std::string& name) {
  name_ = name;
  if (store()) state_->name = name;
}

const std::shared_ptr<ModelState>& Module::store() const {
  static const std::shared_ptr<ModelState> kNone;
  return path().empty() ? state_ : kNone;
}

const std::string& Module::path() const { return settings_->path; }

Precision Module::precision() const { return settings_->policy.mode.value_or(Precision::kFp32); }

// The user's word replaces a promotion. An empty `op` stands for all.
void Module::change_policy(const std::function<void(PrecisionPolicy&)>& change, std::string_view op) {
  visit([&](Module& module) {
    Settings& settings = *module.settings_;
    const uint64_t before = code_of(settings.policy);
    change(settings.policy);
    settings.note(Settings::kPolicy, before, code_of(settings.policy));
    for (auto& [name, site] : settings.sites) {
      if (op.empty() || name == op) state_->promote(site, std::nullopt);
    }
  });
}

void Module::set_precision(Precision precision) {
  if (device_.is_cuda()) require_precision(describe_gpu(device_), precision);
  change_policy([&](PrecisionPolicy& policy) { policy = {precision, true, policy.overrides}; }, "");
}

void Module::set_precision(Op op, Precision precision) {
  if (device_.is_cuda()) require_precision(describe_gpu(device_), precision);
  change_policy([&](PrecisionPolicy& policy) { policy.overrides[op] = precision; }, name_of(op));
}

std::vector<Site> Module::sites() const {
  std::vector<Site> all;
  visit([&](const Module& module) {
    for (const auto& [op, site] : module.settings_->sites) all.push_back(site);
  });
  return all;
}

std::vector<Promotion> Module::promotions() const {
  std::vector<Promotion> all;
  for (const Site& site : sites()) {
    if (site.promoted) all.push_back({site.layer, site.op, *site.promoted, site.promoted_at});
  }
  std::ranges::stable_sort(all, {}, &Promotion::step);
  return all;
}

void Module::train(bool training) {
  visit([&](Module& module) {
    module.settings_->note(Settings::kTraining, std::exchange(module.training_, training), training);
  });
}

void Module::freeze(bool frozen) {
  forbid_in_capture("freezing or unfreezing a layer");
  visit([&](Module& module) {
    module.settings_->note(Settings::kFrozen, std::exchange(module.frozen_, frozen), frozen);
    for (const NamedTensor& parameter : module.parameters_) set_frozen(parameter.tensor, frozen);
  });
  if (store() && frozen && state_->undecided == 0) state_->arrange();
}

void Module::set_frozen(const Tensor& parameter, bool frozen) {
  forbid_in_capture("freezing or unfreezing a parameter");
  require(parameter.impl().node && parameter.impl().node->is_leaf(), "set_frozen: the tensor is no parameter");
  bool& own = parameter.impl().node->frozen;
  settings_->revision->change(&own, std::exchange(own, frozen), frozen);  // a tied one has two modules
}

void Module::visit(const std::function<void(Module&)>& work) {
  work(*this);
  for (const auto& [name, child] : children_) child->visit(work);
}

void Module::visit(const std::function<void(const Module&)>& work) const {
  work(*this);
  for (const auto& [name, child] : children_) std::as_const(*child).visit(work);
}

Module& Module::layer(std::string_view name) {
  const std::string_view first = name.substr(0, name.find('.'));
  std::vector<std::string> known;
  for (const auto& [child_name, child] : children_) {
    if (child_name == first) return first == name ? *child : child->layer(name.substr(first.size() + 1));
    known.push_back(child->path());
  }
  fail("the model has no layer '{}'{}{}", join_names(path(), name), known.empty() ? "" : "; it has ",
       fmt::join(known, ", "));
}

void Module::collect(std::vector<NamedTensor> Module::* kind, const std::string& prefix,
                     std::vector<NamedTensor>& into) const {
  for (const auto& [name, tensor] : this->*kind) into.push_back({join_names(prefix, name), tensor});
  for (const auto& [name, child] : children_) child->collect(kind, join_names(prefix, name), into);
}

std::vector<NamedTensor> Module::distinct(std::vector<NamedTensor> Module::* kind) const {
  std::vector<NamedTensor> all;
  collect(kind, "", all);
  std::unordered_set<const TensorImpl*> seen;
  std::erase_if(all, [&](const NamedTensor& entry) { return !seen.insert(&entry.tensor.impl()).second; });
  return all;
}

std::vector<NamedTensor> Module::parameters() const { return distinct(&Module::parameters_); }

std::vector<NamedTensor> Module::buffers() const { return distinct(&Module::buffers_); }

std::map<std::string, std::string> Module::tied_names() const {
  std::vector<NamedTensor> all;
  collect(&Module::parameters_, "", all);
  collect(&Module::buffers_, "", all);
  std::map<const TensorImpl*, std::string> first_names;
  std::map<std::string, std::string> tied;
  for (const auto& [name, tensor] : all) {
    if (const auto [first, is_new] = first_names.emplace(&tensor.impl(), name); !is_new) tied[name] = first->second;
  }
  return tied;
}

int64_t Module::parameter_count() const {
  int64_t count = 0;
  for (const NamedTensor& parameter : parameters()) count += parameter.tensor.numel();
  return count;
}

void Module::claim_name(const std::string& name) {
  require(!name.empty() && name.find('.') == std::string::npos, "a module's part needs a name with no dot, not '{}'",
          name);
  require(std::ranges::count(names_, name) == 0, "a module has two parts named '{}'", name);
  require(!settings_->policy.mode, "'{}' is added after to(); build the whole model first", name);
  names_.push_back(name);
}

Module& Module::adopt(const std::string& name, std::unique_ptr<Module> child) {
  claim_name(name);
  child->visit([&](Module& module) {
    module.settings_->path = join_names(join_names(path(), name), module.path());
    module.settings_->revision = settings_->revision;
  });
  settings_->revision->raise();
  return *children_.emplace_back(name, std::move(child)).second;
}

Tensor Module::add_parameter(const std::string& name, const Tensor& initial) {
  claim_name(name);
  require(initial.dtype() == DType::kFloat32, "parameter '{}' must be fp32, not {}", name, name_of(initial.dtype()));
  require(initial.numel() > 0, "parameter '{}' has shape {}; its sizes must be at least 1", name, initial.shape());
  const bool is_tied = initial.impl().node != nullptr && initial.impl().node->is_leaf();
  return parameters_.emplace_back(name, is_tied ? initial : require_grad(initial.detach())).tensor;
}

Tensor Module::add_filter(const std::string& name, const Tensor& initial) {
  require(initial.rank() == 4, "filter '{}' must be [out, height, width, in], not {}", name, initial.shape());
  Tensor filter = add_parameter(name, initial);
  filter.impl().layout = FileLayout::kFilter;
  return filter;
}

Tensor Module::add_buffer(const std::string& name, const Tensor& initial) {
  claim_name(name);
  require(initial.dtype() == DType::kFloat32, "buffer '{}' must be fp32, not {}", name, name_of(initial.dtype()));
  return buffers_.emplace_back(name, initial.detach()).tensor;
}

}  // namespace mezzo
