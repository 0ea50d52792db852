#include "mezzo/framework/numerics/trial.h"

#include <algorithm>

#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// Timing new kernels for one run would cost more than it saves.
ExecutionOptions unfused_by_rule() {
  ExecutionOptions options = execution();
  options.fuse = false;
  options.deterministic = true;
  return options;
}

// Other leaves' gradients are computed, for they may overflow, and then dropped.
struct ParametersAlone final : LeafSink {
  void expect(const Node&) override {}
  void deliver(const Node& leaf, const Tensor& gradient) override {
    if (leaf.model != nullptr && gradient.defined()) add_to_totals({leaf.accumulation_of(gradient)});
  }
};

}  // namespace

std::vector<Slot> StepModels::trained_parameters() const {
  std::vector<Slot> slots;
  for (size_t i = 0; i < trained; ++i)
    std::ranges::copy_if(all[i]->parameters, std::back_inserter(slots),
                         [](const Slot& slot) { return requires_grad(slot.tensor); });
  return slots;
}

ModelState* StepModels::owner_of(const Site& site) const {
  const auto found = std::ranges::find_if(all, [&](const auto& model) { return model->owns(site); });
  return found != all.end() ? found->get() : nullptr;
}

std::string StepModels::name_of(const ModelState* model) const {
  const auto place = std::ranges::find(all, model, &std::shared_ptr<ModelState>::get) - all.begin();
  if (place == std::ssize(all)) return "";
  if (!model->name.empty() || place == 0) return model->name;
  return fmt::format("the other model{} ({})", place > 1 ? fmt::format(" no. {}", place) : "", model->class_name);
}

std::vector<Promotion> StepModels::promotions() const {
  std::vector<Promotion> listed;
  for (const auto& model : all) {
    for (Promotion& promotion : model->promotions()) {
      if (model != all.front()) promotion.model = name_of(model.get());
      listed.push_back(std::move(promotion));
    }
  }
  std::ranges::stable_sort(listed, {}, &Promotion::step);
  return listed;
}

Trial::Trial(StepModels& models, bool in_fp32)
    : models_(models),
      unfused_(unfused_by_rule()),
      in_fp32_(everything_in_fp32(), in_fp32),
      loss_(models.all.front().get()),
      overflows_((finish_pending_work(), models.all.front()->device())) {
  const Tensor& counter = thread_draws(models.all.front()->device()).counter;
  saved_.emplace_back(counter, copy_of(counter));
  for (const auto& model : models.all) save(*model);
  for (const Slot& slot : models.trained_parameters()) {
    const std::shared_ptr<Node>& leaf = slot.tensor.impl().node;
    const auto gradient_of = [](Node& of) { return std::tie(of.total, of.reached, of.scale, of.has_true_gradient); };
    at_end_.emplace_back([leaf, gradient_of, before = std::tuple<Tensor, Tensor, Tensor, bool>(gradient_of(*leaf))] {
      gradient_of(*leaf) = before;
    });
    gradient_of(*leaf) = std::tuple(lazy_zeros(slot.tensor.shape(), slot.tensor.device()), Tensor(), Tensor(), true);
  }
}

void Trial::save(ModelState& model) {
  for (const Tensor& tensor :
       {model.staged, model.committed, model.draws.counter, model.fp8->amaxes, model.fp8->scales})
    saved_.emplace_back(tensor, copy_of(tensor));
  // A run in FP32 fetches masters that no step needs.
  std::vector<std::shared_ptr<Storage>> unfetched;
  for (const Slot& slot : model.parameters) {
    if (!has_memory(slot.tensor)) unfetched.push_back(slot.tensor.impl().storage);
  }
  at_end_.emplace_back([&model, unfetched, before = std::pair(model.step_is_open, model.is_carried)] {
    std::tie(model.step_is_open, model.is_carried) = before;
    for (const auto& storage : unfetched) {
      if (storage->parked.defined()) storage->allocation = nullptr;
    }
  });
}

void Trial::on_model(const std::shared_ptr<ModelState>& model) {
  if (std::ranges::count(models_.all, model) == 0) save(*models_.all.emplace_back(model));
}

void Trial::on_output(const Tensor& output) {
  if (watcher) watcher(output);
}

void Trial::backward(const Tensor& loss, float scale) const {
  require(loss.numel() == 1, "the loss must be a scalar, not {}", loss.shape());
  const auto trained = std::span(models_.all).first(models_.trained);
  const auto takes = [&](const Node& node) {
    return node.is_leaf() &&
           (node.model == nullptr || std::ranges::count(trained, node.model, &std::shared_ptr<ModelState>::get) > 0);
  };
  ParametersAlone sink;
  backward_into({takes, {}, &sink}, loss, Tensor::full(loss.shape(), scale, loss.dtype(), loss.device()));
}

void Trial::rewind() const {
  finish_pending_work();
  for (const auto& [tensor, copy] : saved_) copy_elements(tensor, copy);
}

Trial::~Trial() {
  try {
    rewind();
  } catch (const MachineError&) {
    saved_.clear();  // the device is lost, as the next call to it will say
  }
  for (const auto& work : at_end_) work();
}

}  // namespace mezzo
