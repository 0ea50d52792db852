// Where a model's slots lie, and how their copies follow a write.

#include <algorithm>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/tensor/random.h"

namespace mezzo {
namespace {

// Gives offsets to those that `belongs` picks, and -1 to the rest. Returns zeros for all of them.
template <class Predicate>
Tensor lay_out(std::vector<Slot>& slots, Device device, Predicate belongs) {
  int64_t end = 0;
  for (Slot& slot : slots)
    slot.offset = belongs(slot) ? std::exchange(end, end + round_up(slot.tensor.numel(), ModelState::kBlock)) : -1;
  return Tensor::zeros({std::max(end, ModelState::kBlock)}, DType::kFloat32, device);
}

// Every handle and view of the tensor follows.
void place(const Tensor& tensor, const Tensor& flat, int64_t offset) {
  Storage& storage = *tensor.impl().storage;
  storage.allocation = flat.impl().storage->allocation;
  storage.offset = offset * size_of(flat.dtype());
  storage.parked = {};
}

void move_into(const Tensor& flat, const Slot& slot) {
  copy_elements(slot.part_of(flat), moved(without_fetching(slot.tensor), flat.device()));
  place(slot.tensor, flat, slot.offset);
}

// Every handle of the tensor follows.
void point_at(const Tensor& tensor, const Tensor& memory) {
  tensor.impl().storage = memory.impl().storage;
  tensor.impl().byte_offset = memory.impl().byte_offset;
}

int64_t offset_of(const Tensor& part) { return part.impl().byte_offset / size_of(part.dtype()); }

}  // namespace

// Of a master, and of its low-precision copy.
class ModelState::ParameterKeeper final : public StorageKeeper {
 public:
  ParameterKeeper(ModelState& model, Slot& slot) : model_(model), slot_(slot) {}

  void on_write(const Tensor& part) override {
    if (!is_master(part)) return note_lent();  // it is no copy any more
    model_.revision->watch();
    slot_.is_written_in_steps = slot_.is_written_in_steps || thread_context().step != nullptr;
    if (!std::exchange(slot_.made, {}).empty()) model_.revision->raise();
    if (!slot_.low.defined() || part.numel() == 0) return;
    // Whole blocks, because a view that is aligned in FP32 may not be so in halves.
    const int64_t begin = offset_of(part) / kBlock * kBlock;
    refresh(begin, std::min(round_up(offset_of(part) + part.numel(), kBlock), slot_.tensor.numel()) - begin);
    note_write(slot_.low);
  }

  void on_lend(const Tensor& part, Loan loan) override {
    // A kernel has the address only while it runs, and only reads the copy that it was given.
    const bool in_kernel = thread_context().in_kernel;
    if (in_kernel && !is_master(part)) return;
    if (!in_kernel && (loan == Loan::kShared || requires_grad(slot_.tensor)) && !std::exchange(model_.is_pinned, true))
      model_.arrange();
    if (loan == Loan::kToRead) return;
    materialize(slot_.tensor);
    slot_.tensor.impl().storage->parked = {};
    note_lent();
  }

  Tensor copy_as(const Tensor& part, DType dtype) override {
    if (!is_master(part) || slot_.lent || !is_half(dtype) || dtype != model_.low_type ||
        offset_of(part) * size_of(dtype) % 16 != 0)
      return {};
    if (!slot_.low.defined()) {
      if (capturing()) return {};
      const OutsideGraph no_op;
      const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
      slot_.low = Tensor::empty(slot_.tensor.shape(), dtype, model_.device());
      slot_.low.impl().storage->keeper = slot_.tensor.impl().storage->keeper;
      refresh(0, slot_.low.numel());
      if (slot_.is_written_in_steps) model_.revision->raise();  // a step that was recorded earlier would leave it stale
    }
    return slot_.low.alias(part.shape(), offset_of(part));
  }

  std::vector<Tensor> made_once(const Tensor& whole, const Maker& make) override {
    if (!is_master(whole) || whole.numel() != slot_.tensor.numel() || requires_grad(slot_.tensor) || slot_.lent ||
        slot_.is_in_row() || slot_.is_written_in_steps || model_.low_type != DType::kFloat16)
      return {};
    model_.revision->watch();
    // Each write has the steps recorded again, so one that is written again and again gets none.
    if (slot_.made.empty() && !capturing() && slot_.times_made < 3) {
      const OutsideGraph no_op;
      const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
      ++slot_.times_made;
      slot_.made = make(slot_.low.defined() ? slot_.low : converted(on_device(0, whole.numel()), model_.low_type));
    }
    return slot_.made;
  }

 private:
  bool is_master(const Tensor& part) const { return part.impl().storage == slot_.tensor.impl().storage; }

  void note_lent() {
    if (!std::exchange(slot_.lent, true)) model_.revision->raise();
  }

  // A master that is on the host stays there.
  Tensor on_device(int64_t begin, int64_t count) const {
    const Tensor master = without_fetching(slot_.tensor).alias({count}, begin);
    return master.device() == model_.device() ? master : moved(converted(master, model_.low_type), model_.device());
  }

  void refresh(int64_t begin, int64_t count) {
    copy_elements(slot_.low.alias({count}, begin), on_device(begin, count));
  }

  ModelState& model_;
  Slot& slot_;
};

// A step stages its own writes to a buffer.
class ModelState::BufferKeeper final : public StorageKeeper {
 public:
  BufferKeeper(ModelState& model, Slot& slot) : model_(model), slot_(slot) {}

  void on_write(const Tensor& part) override {
    if (!is_in_step()) copy_elements(model_.committed.alias(part.shape(), slot_.offset + offset_of(part)), part);
  }

  void on_lend(const Tensor&, Loan loan) override {
    if (loan != Loan::kToRead && !is_in_step() && !std::exchange(slot_.lent, true)) model_.revision->raise();
  }

 private:
  bool is_in_step() const {
    const Context& context = thread_context();
    return model_.undecided > 0 || (model_.step_is_open && (context.model == &model_ || context.step != nullptr));
  }

  ModelState& model_;
  Slot& slot_;
};

class ModelState::GradientKeeper final : public StorageKeeper {
 public:
  explicit GradientKeeper(ModelState& model) : model_(model) {}

  void on_write(const Tensor&) override {
    if (!std::exchange(model_.gradients_are_lent, true)) model_.revision->raise();
  }

  void on_lend(const Tensor& part, Loan loan) override {
    if (loan != Loan::kToRead) on_write(part);
    const bool may_move = loan == Loan::kShared || part.impl().storage != model_.gradients.impl().storage;
    if (may_move && !thread_context().in_kernel && !std::exchange(model_.is_pinned, true)) model_.arrange();
  }

  void on_fetch() override {
    if (std::exchange(model_.steps_without_totals, false)) model_.revision->raise();
  }

 private:
  ModelState& model_;
};

void ModelState::keep(const Tensor& tensor, std::shared_ptr<StorageKeeper> keeper) {
  tensor.impl().storage->keeper = keepers_.emplace_back(std::move(keeper));
}

std::shared_ptr<ModelState> ModelState::make(const Module& model, Device device, DType low_type,
                                             std::shared_ptr<Revision> revision) {
  auto state = std::make_shared<ModelState>();
  state->low_type = low_type;
  state->revision = std::move(revision);
  state->keepers_.push_back(std::make_shared<GradientKeeper>(*state));
  const auto slots_for = [&](const std::vector<NamedTensor>& entries) {
    std::vector<Slot> slots;
    for (const auto& [entry_name, tensor] : entries) {
      point_at(tensor, parked_copy(tensor, device));
      tensor.impl().provenance = {};
      slots.push_back({entry_name, tensor});
    }
    return slots;
  };

  state->buffers = slots_for(model.buffers());
  state->staged = lay_out(state->buffers, device, [](const Slot&) { return true; });
  for (Slot& slot : state->buffers) {
    move_into(state->staged, slot);
    state->keep(slot.tensor, std::make_shared<BufferKeeper>(*state, slot));
  }
  state->committed = copy_of(state->staged);

  state->parameters = slots_for(model.parameters());
  state->reached = Tensor::zeros({std::ssize(state->parameters)}, DType::kFloat32, device);
  for (int64_t i = 0; Slot& slot : state->parameters) {
    auto leaf = std::make_shared<Node>(slot.tensor, slot.name);
    leaf->total = slot.total = lazy_zeros(slot.tensor.shape(), device);
    leaf->model = state.get();
    leaf->revision = state->revision;
    leaf->reached = state->reached;
    leaf->slot = i++;
    leaf->frozen = !requires_grad(slot.tensor);
    slot.tensor.impl().node = std::move(leaf);
    slot.tensor.impl().provenance.learned = true;
    slot.total.impl().storage->keeper = state->keepers_.front();
    state->keep(slot.tensor, std::make_shared<ParameterKeeper>(*state, slot));
  }
  state->arrange();

  RandomState& random = random_state();
  const uint64_t earlier = random.models_seeded++;
  state->draws = Draws::on(device, earlier == 0 ? random.seed : random_bits(random.seed, earlier));
  return state;
}

bool ModelState::belongs_in_row(const Slot& slot) const {
  // One that is frozen and thawed again and again would spend its time moving.
  const bool stays = slot.is_in_row() && (slot.is_averaged || slot.times_left >= 2 || undecided > 0);
  return is_pinned || (slot.optimizers > 0 && (requires_grad(slot.tensor) || stays));
}

void ModelState::arrange() {
  bool moves = !masters.defined();
  for (Slot& slot : parameters) {
    moves = moves || belongs_in_row(slot) != slot.is_in_row();
    const bool is_idle = !requires_grad(slot.tensor) && (slot.is_idle || undecided == 0);
    if (std::exchange(slot.is_idle, is_idle) != is_idle && slot.is_in_row()) ++arrangement, revision->raise();
  }
  if (!moves) return;
  finish_pending_work();
  const OutsideGraph no_op;
  const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
  const Scoped<uint64_t> undated(thread_context().work.recorded_at, 0);
  ++arrangement;
  revision->raise();
  for (Slot& slot : parameters) {
    if (!slot.is_in_row() || belongs_in_row(slot)) continue;
    ++slot.times_left;
    Storage& master = *slot.tensor.impl().storage;
    master.parked = parked_copy(slot.tensor, device()).impl().storage->parked;
    master.allocation = nullptr;
    slot.low = {};
    point_at(slot.total, slot.tensor.impl().node->has_true_gradient ? copy_of(slot.total)
                                                                    : lazy_zeros(slot.total.shape(), device()));
    slot.total.impl().storage->keeper = keepers_.front();
  }
  masters = lay_out(parameters, device(), [&](const Slot& slot) { return belongs_in_row(slot); });
  gradients = lazy_zeros(masters.shape(), device());
  gradients.impl().storage->keeper = keepers_.front();
  for (Slot& slot : parameters) {
    if (!slot.is_in_row()) continue;
    slot.made.clear();
    move_into(masters, slot);
    if (has_memory(slot.total)) copy_elements(slot.part_of(gradients), slot.total);
    point_at(slot.total, slot.part_of(gradients));
  }
  if (!is_half(low_type)) return;
  low_copies = converted(masters, low_type);
  for (Slot& slot : parameters) {
    if (!slot.is_in_row()) continue;
    if (!slot.low.defined()) slot.low = make_unfilled(slot.tensor.shape(), low_type, device());
    slot.low.impl().storage->keeper = slot.tensor.impl().storage->keeper;
    place(slot.low, low_copies, slot.offset);
  }
}

}  // namespace mezzo
