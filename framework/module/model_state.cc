#include "mezzo/framework/module/model_state.h"

#include <algorithm>
#include <ranges>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {
namespace {

struct OpenModels : std::vector<std::weak_ptr<ModelState>> {};

}  // namespace

void ModelState::set_seed(uint64_t seed) { revision->change(&draws, std::exchange(draws.seed, seed), seed); }

void ModelState::open_step() {
  Context& context = thread_context();
  if (context.recomputing) return;
  if (context.model_watcher == nullptr) {
    auto& open = context.kept<OpenModels>();
    std::erase_if(open, [](const auto& entry) { return entry.expired() || !entry.lock()->step_is_open; });
    if (std::ranges::none_of(open, [&](const auto& entry) { return entry.lock().get() == this; }))
      open.push_back(weak_from_this());
    last_run = context.stamp;
  }
  if (std::exchange(is_carried, false)) copy_elements(committed, staged);
  if (std::exchange(step_is_open, true)) return;
  finish_pending_work();  // or an overflow in it would count against this step
  ++context.stamp;
  for (const Slot& slot : buffers) {
    if (slot.lent) copy_elements(slot.part_of(committed), slot.tensor);
  }
}

std::vector<std::shared_ptr<ModelState>> open_models() {
  std::vector<std::shared_ptr<ModelState>> open;
  for (const auto& entry : thread_context().kept<OpenModels>()) {
    if (auto model = entry.lock(); model && model->step_is_open && !model->abandoned) open.push_back(std::move(model));
  }
  return open;
}

void ModelState::close_step() { step_is_open = is_carried = false; }

bool ModelState::has_live_output() const {
  return std::ranges::any_of(outputs, [](const std::weak_ptr<Node>& output) {
    const std::shared_ptr<Node> entry = output.lock();
    return entry && (entry->backward || entry->recompute);
  });
}

void ModelState::undo_step() {
  if (!step_is_open && undecided == 0) return;
  finish_pending_work();
  if (has_memory(gradients)) dispatch(device(), [&](auto backend) { fill(backend, gradients, 0); });
  reached.fill(0);
  if (fp8->in_use) fp8->amaxes.fill(0);
  copy_elements(staged, committed);
  close_step();
}

void ModelState::refresh_copies() const {
  if (low_copies.defined()) copy_elements(low_copies, masters);
  copy_elements(committed, staged);
}

bool ModelState::has_fp16() const {
  const auto stores_fp16 = [](Precision precision) { return storage_type(precision) == DType::kFloat16; };
  return std::ranges::any_of(layers, [&](const auto& layer) {
    return stores_fp16(layer->policy.mode.value_or(Precision::kFp32)) ||
           std::ranges::any_of(layer->policy.overrides | std::views::values, stores_fp16);
  });
}

LayerSites* ModelState::sites_of(std::string_view layer) const {
  const auto found = std::ranges::find(layers, layer, &LayerSites::path);
  return found != layers.end() ? found->get() : nullptr;
}

bool ModelState::owns(const Site& site) const {
  const LayerSites* layer = sites_of(site.layer);
  return layer != nullptr && layer->sites.contains(site.op) && &layer->sites.at(site.op) == &site;
}

void ModelState::promote(Site& site, std::optional<Precision> precision, int64_t step) const {
  const auto code = [](std::optional<Precision> of) { return of ? 1 + static_cast<uint64_t>(*of) : 0; };
  revision->change(&site, code(site.promoted), code(precision));
  site.promoted = precision;
  site.promoted_at = step;
}

std::vector<Promotion> ModelState::promotions() const {
  std::vector<Promotion> all;
  for (const auto& layer : layers) {
    for (const auto& [op, site] : layer->sites) {
      if (site.promoted) all.push_back({site.layer, site.op, *site.promoted, site.promoted_at});
    }
  }
  std::ranges::stable_sort(all, {}, &Promotion::step);
  return all;
}

ModelState& whole_state_of(const Module& model, std::string_view user) {
  require(model.store() != nullptr, "{} takes the whole model, after to(device, precision)", user);
  return *model.store();
}

LossScope::LossScope(const ModelState* model)
    : scoped_policy_(thread_context().policy, thread_context().policy),
      sites_(thread_context().sites, model != nullptr ? model->layers.front().get() : thread_context().sites) {
  if (model == nullptr || thread_context().policy != nullptr) return;
  policy_.overrides = model->layers.front()->policy.overrides;
  thread_context().policy = &policy_;
}

}  // namespace mezzo
