#include "mezzo/framework/module/model_state.h"

#include <algorithm>
#include <ranges>
#include <span>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/random.h"

namespace mezzo {
namespace {

std::vector<Slot> lay_out(const std::vector<NamedTensor>& entries) {
  std::vector<Slot> slots;
  int64_t offset = 0;
  for (const auto& [name, tensor] : entries) {
    slots.push_back({name, tensor, offset});
    offset += round_up(tensor.numel(), ModelState::kBlock);
  }
  return slots;
}

Tensor gather(const std::vector<Slot>& slots, Device device) {
  const int64_t size = slots.empty() ? 1 : slots.back().offset + slots.back().tensor.numel();
  Tensor flat = Tensor::zeros({round_up(size, ModelState::kBlock)}, DType::kFloat32, device);
  for (const Slot& slot : slots) {
    const Tensor part = slot.part_of(flat);
    part.copy_from(slot.tensor);
    TensorImpl& impl = slot.tensor.impl();
    impl.storage = part.impl().storage;
    impl.byte_offset = part.impl().byte_offset;
    impl.provenance = {};
  }
  return flat;
}

bool lies_in(const Tensor& part, const Tensor& flat) {
  return flat.defined() && part.impl().storage == flat.impl().storage;
}

int64_t offset_of(const Tensor& part) { return part.impl().byte_offset / size_of(part.dtype()); }

template <class Slots>
auto slots_under(Slots& slots, const Tensor& part) {
  const int64_t begin = offset_of(part);
  const auto first =
      std::ranges::partition_point(slots, [&](const Slot& slot) { return slot.offset + slot.tensor.numel() <= begin; });
  const auto last =
      std::partition_point(first, slots.end(), [&](const Slot& slot) { return slot.offset < begin + part.numel(); });
  return std::span(first, last);
}

}  // namespace

std::shared_ptr<ModelState> ModelState::make(const Module& model, Device device, DType low_type) {
  auto state = std::make_shared<ModelState>();
  state->parameters = lay_out(model.parameters());
  state->masters = gather(state->parameters, device);
  state->low_copies = is_half(low_type) ? converted(state->masters, low_type) : Tensor();
  state->gradients = Tensor::zeros(state->masters.shape(), DType::kFloat32, device);
  state->reached = Tensor::zeros({std::ssize(state->parameters)}, DType::kFloat32, device);
  for (int64_t i = 0; const Slot& slot : state->parameters) {
    auto leaf = std::make_shared<Node>(slot.tensor, slot.name);
    leaf->total = slot.part_of(state->gradients);
    leaf->reached = state->reached;
    leaf->slot = i++;
    leaf->frozen = !requires_grad(slot.tensor);
    slot.tensor.impl().node = std::move(leaf);
    slot.tensor.impl().provenance.learned = true;
  }
  state->buffers = lay_out(model.buffers());
  state->staged = gather(state->buffers, device);
  state->committed = state->staged.clone();
  state->draws = {random_state().seed, new_draw_counter(device)};
  for (const Tensor& flat : {state->masters, state->low_copies, state->gradients, state->staged}) {
    if (flat.defined()) flat.impl().storage->keeper = state;
  }
  return state;
}

void ModelState::seek_draws(int64_t step, int64_t micro_batch) const {
  const uint64_t draw = first_draw_of(step, micro_batch);
  draws.counter.view({sizeof draw}).write_bytes(&draw);
}

void ModelState::set_seed(uint64_t seed) { revision->change(&draws, std::exchange(draws.seed, seed), seed); }

void ModelState::open_step() {
  if (std::exchange(step_is_open, true)) return;
  finish_pending_work();  // or an overflow in it would count against this step
  ++thread_context().stamp;
  for (const Slot& slot : buffers) {
    if (slot.lent) copy_elements(slot.part_of(committed), slot.tensor);
  }
}

void ModelState::close_step() { step_is_open = awaits_decision = false; }

void ModelState::undo_step() {
  if (!step_is_open && !awaits_decision) return;
  clear_gradients();
  reached.fill(0);
  if (fp8->in_use) fp8->amaxes.fill(0);
  copy_elements(staged, committed);
  close_step();
}

void ModelState::clear_gradients() const {
  finish_pending_work();
  dispatch(device(), [&](auto backend) { fill(backend, gradients, 0); });
}

void ModelState::refresh_copies() const {
  if (low_copies.defined()) copy_elements(low_copies, masters);
  copy_elements(committed, staged);
}

bool ModelState::is_in_step() const {
  const Context& context = thread_context();
  return awaits_decision || (step_is_open && (context.model == this || context.step != nullptr));
}

void ModelState::on_write(const Tensor& part) {
  if (lies_in(part, gradients)) return on_lend(part);
  if (lies_in(part, low_copies)) return on_lend(part);  // it is no copy any more
  if (lies_in(part, staged)) {
    if (!is_in_step()) copy_elements(committed.view(part.shape(), offset_of(part)), part);
  } else if (low_copies.defined() && part.numel() > 0) {
    // Whole blocks, because a view that is aligned in FP32 may not be so in halves.
    const int64_t begin = offset_of(part) / kBlock * kBlock;
    const Shape blocks{round_up(offset_of(part) + part.numel(), kBlock) - begin};
    copy_elements(low_copies.view(blocks, begin), masters.view(blocks, begin));
  }
}

void ModelState::on_lend(const Tensor& part) {
  if (lies_in(part, gradients)) {
    if (!std::exchange(gradients_are_lent, true)) revision->raise();
    return;
  }
  const bool is_buffer = lies_in(part, staged);
  // A step stages its own writes to a buffer, and an op of the user's only reads the low copy that it was given.
  if (is_buffer ? is_in_step() : lies_in(part, low_copies) && thread_context().in_kernel) return;
  for (Slot& slot : slots_under(is_buffer ? buffers : parameters, part)) {
    if (!std::exchange(slot.lent, true)) revision->raise();
  }
}

Tensor ModelState::copy_as(const Tensor& part, DType dtype) const {
  const bool has_copy = lies_in(part, masters) && low_copies.defined() && low_copies.dtype() == dtype &&
                        offset_of(part) * size_of(dtype) % 16 == 0 &&
                        std::ranges::none_of(slots_under(parameters, part), &Slot::lent);
  return has_copy ? low_copies.view(part.shape(), offset_of(part)) : Tensor();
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

ModelState& whole_state_of(const Module& model, std::string_view user) {
  require(model.store() != nullptr, "{} takes the whole model, after to(device, precision)", user);
  return *model.store();
}

LossScope::LossScope(const Module& model)
    : scoped_policy_(thread_context().policy, thread_context().policy),
      sites_(thread_context().sites, model.store() ? model.store()->layers.front().get() : thread_context().sites) {
  if (!model.store() || thread_context().policy != nullptr) return;
  policy_.overrides = model.store()->layers.front()->policy.overrides;
  thread_context().policy = &policy_;
}

}  // namespace mezzo
