#include "mezzo/framework/io/checkpoint.h"

#include <algorithm>

#include "mezzo/framework/io/base_weights.h"
#include "mezzo/framework/io/run_state.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

const std::map<std::string, DType>& float_types() {
  static const std::map<std::string, DType> kTypes = {
      {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}};
  return kTypes;
}

Shape in_torch_layout(const Shape& filter) { return {filter[0], filter[3], filter[1], filter[2]}; }

// Transposes each of `count` matrices.
void transpose(const float* from, float* to, int64_t count, int64_t rows, int64_t columns) {
  const int64_t size = rows * columns;
  parallel_for(count, 64, [&](int64_t begin, int64_t end) {
    for (int64_t offset = begin * size; offset < end * size; offset += size) {
      for (int64_t row = 0; row < rows; ++row) {
        for (int64_t column = 0; column < columns; ++column)
          to[offset + column * rows + row] = from[offset + row * columns + column];
      }
    }
  });
}

void require_own_optimizer(const Module& model, const Optimizer& optimizer) {
  const ModelState& state = whole_state_of(model, "a checkpoint with an optimizer");
  const auto shape_of = [](const Slot& slot) { return slot.tensor.shape(); };
  require(std::ranges::equal(state.parameters, optimizer.transaction().model().parameters, {}, shape_of, shape_of),
          "a checkpoint takes the whole model, after to(device, precision), and its own optimizer");
  require(!optimizer.transaction().holds_average(),
          "the model holds its averaged weights; a checkpoint of them takes no optimizer");
}

bool is_of_a_parameter(std::string_view run_name) {
  run_name.remove_prefix(kRunPrefix.size());
  return run_name.starts_with("moment") || run_name.starts_with("average/");
}

}  // namespace

struct Checkpoint::Target {
  bool is_filter() const { return owner.impl().layout == FileLayout::kFilter; }

  std::string name;
  Tensor tensor;  // undefined for what an optimizer has yet to keep of a frozen parameter
  Tensor owner;   // the parameter or buffer whose layout it has
  std::vector<std::string> other_names;
  // In place of a copy into `tensor`. It gets an undefined tensor where a file may lack it, and does.
  std::function<void(const Tensor&)> set;
  bool is_optional = false;
};

// `counts` has each parameter's updates. What an optimizer keeps has a tensor only for one who `reads` it.
std::vector<Checkpoint::Target> Checkpoint::targets_of(const Module& model, const Optimizer* optimizer,
                                                       const std::vector<int64_t>& counts, bool reads) {
  std::vector<Target> targets;
  const std::map<std::string, std::string> tied = model.tied_names();
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      Target& target = targets.emplace_back(name, tensor, tensor);
      for (const auto& [other, listed] : tied) {
        if (listed == name) target.other_names.push_back(other);
      }
    }
  }
  if (optimizer == nullptr) return targets;
  const ModelState& state = optimizer->transaction().model();
  Updates& updates = optimizer->transaction().updates();
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    const Slot& slot = state.parameters[i];
    for (const int which : updates.kinds_kept(i)) {
      const std::string kind = which == Updates::kAverage ? "average" : fmt::format("moment{}", which + 1);
      const bool is_new = counts[i] == 0;
      targets.push_back({fmt::format("{}{}/{}", kRunPrefix, kind, slot.name),
                         !reads || (is_new && slot.is_idle) ? Tensor() : updates.kept(i, which),
                         slot.tensor,
                         {},
                         [&updates, i, which, is_new](const Tensor& values) {
                           updates.set_kept(i, which, is_new ? Tensor() : values);
                         },
                         is_new});
    }
  }
  for (size_t i = 0; i < state.buffers.size(); ++i) {
    if (!updates.averages_buffer(i)) continue;
    const Slot& slot = state.buffers[i];
    const Tensor average = slot.part_of(updates.average_buffers);
    targets.push_back(
        {fmt::format("{}average/{}", kRunPrefix, slot.name),
         average,
         slot.tensor,
         {},
         [average, live = slot.tensor](const Tensor& values) { average.copy_from(values.defined() ? values : live); },
         true});
  }
  return targets;
}

Checkpoint::Checkpoint(const Module& model) : Checkpoint(model, nullptr, {}, false) {}

Checkpoint::Checkpoint(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark)
    : Checkpoint(model, &optimizer, bookmark, false) {}

Checkpoint::Checkpoint(const Module& model, const Optimizer* optimizer, const Bookmark& bookmark, bool may_wait) {
  constexpr std::string_view kVariance = "running_var";
  // A larger model has epochs beside which the pause is nothing, and may need the room.
  constexpr int64_t kSmallBytes = 64 << 20;
  if (optimizer != nullptr) require_own_optimizer(model, *optimizer);
  std::vector<Target> targets = targets_of(
      model, optimizer,
      optimizer != nullptr ? optimizer->transaction().updates().read_counts() : std::vector<int64_t>(), true);
  const std::set<std::string> base = optimizer != nullptr ? write_base(model, *this) : std::set<std::string>();
  std::erase_if(targets, [&](const Target& target) { return !target.tensor.defined() || base.contains(target.name); });
  int64_t bytes = 0;
  for (const Target& target : targets) bytes += target.tensor.bytes();
  for (const Target& target : targets) {
    const std::string& name = target.name;
    if (may_wait && bytes <= kSmallBytes && without_fetching(target.tensor).device().is_cuda()) {
      copies_.push_back({name, copy_of(target.tensor), target.is_filter()});
    } else {
      write(name, target.tensor, target.is_filter());
    }
    // PyTorch's batch norm has this count, and does not use it when it has a momentum.
    if (name.ends_with(kVariance) && !name.starts_with(kRunPrefix))
      tensors[name.substr(0, name.size() - kVariance.size()) + "num_batches_tracked"] = stored_count(0);
  }
  if (!copies_.empty()) synchronize(model.device());
  write_promotions(model, *this);
  write_draws(model, *this);
  if (optimizer == nullptr) return;
  write_updates(*optimizer, *this);
  write_fp8_scales(model, *this);
  write_counters({optimizer->status(), optimizer->scaler(), random_state(), bookmark, model.store()->draws.seed,
                  model.store()->draws.read().next, thread_draws(model.device()).read().next},
                 *this);
}

Checkpoint::Checkpoint(const std::map<std::string, Checkpoint>& parts) {
  for (const auto& [name, part] : parts) {
    require(!name.empty() && name.find('/') == std::string::npos && name + '/' != kRunPrefix,
            "{:?} cannot name a part of a checkpoint", name);
    const std::string prefix = name + '/';
    for (const auto& [key, tensor] : part.tensors) tensors[prefix + key] = tensor;
    for (const auto& [key, value] : part.metadata) metadata[prefix + key] = value;
    for (const std::string& key : part.no_filters_) no_filters_.insert(prefix + key);
  }
}

Checkpoint Checkpoint::part(const std::string& name) const {
  const std::string prefix = name + '/';
  Checkpoint own;
  own.source = fmt::format("{}, part {}", source, name);
  const auto take = [&](const auto& from, auto& into) {
    for (const auto& [key, value] : from) {
      if (key.starts_with(prefix)) into[key.substr(prefix.size())] = value;
    }
  };
  take(tensors, own.tensors);
  take(metadata, own.metadata);
  for (const std::string& key : no_filters_) {
    if (key.starts_with(prefix)) own.no_filters_.insert(key.substr(prefix.size()));
  }
  require(!own.tensors.empty(), "{}: it has no part named {:?}", source, name);
  return own;
}

void Checkpoint::fetch_copies() {
  for (const auto& [name, tensor, as_filter] : std::exchange(copies_, {})) write(name, tensor, as_filter);
}

// Everything is checked before anything is changed.
RestoreReport Checkpoint::copy_into(const Module& model, std::vector<Target> targets, bool with_optimizer,
                                    bool strict) const {
  const std::set<std::string> base = strict ? check_base(model, *this) : std::set<std::string>();
  std::erase_if(targets, [&](const Target& target) { return base.contains(target.name); });
  RestoreReport report;
  std::vector<std::tuple<const Target*, std::string, bool>> copies;
  std::set<std::string_view> names;
  for (const Target& target : targets) {
    std::string name = target.name;
    const Shape& shape = target.owner.shape();
    names.insert(target.name);
    for (const std::string& other : target.other_names) {
      names.insert(other);
      if (!tensors.contains(other)) continue;
      if (!tensors.contains(name)) name = other;
      require(tensors.at(other) == tensors.at(name), "{}: its {} and {} differ, and the model ties them", source, name,
              other);
    }
    if (target.is_optional && !tensors.contains(name)) {
      copies.emplace_back(&target, "", false);
      continue;
    }
    if (!strict && !tensors.contains(name)) {
      report.missing.push_back(name);
      continue;
    }
    // Another's file does not say what is a filter. The model does, or else the shape.
    const bool fits_as_it_is =
        is_foreign_ && !target.is_filter() && tensors.contains(name) && tensors.at(name).shape == shape;
    if (const bool as_filter = is_filter(name) && !fits_as_it_is; shape_read(name, as_filter) == shape) {
      copies.emplace_back(&target, name, as_filter);
      continue;
    }
    require(!strict, "{}: {} has shape {}, and the model's has {}", source, name, tensors.at(name).shape,
            target.is_filter() ? in_torch_layout(shape) : shape);
    report.mismatched.push_back(name);
  }
  for (const auto& [name, tensor] : tensors) {
    const bool counts = name.starts_with(kRunPrefix) ? with_optimizer && is_of_a_parameter(name)
                                                     : !name.ends_with("num_batches_tracked");
    if (!counts || names.contains(name)) continue;
    require(!strict, "{}: it has {:?}, which this model and optimizer have not", source, name);
    report.left_over.push_back(name);
  }

  for (const auto& [target, name, as_filter] : copies) {
    const Tensor values = name.empty() ? Tensor() : read(name, as_filter);
    target->set ? target->set(values) : target->tensor.copy_from(values);
    if (target->set || target->is_filter() || values.rank() != 4) continue;
    const bool fits_either_way = is_foreign_ && values.shape() == in_torch_layout(values.shape());
    target->owner.impl().layout = fits_either_way ? FileLayout::kUndecided : FileLayout::kAsItIs;
  }
  return report;
}

RestoreReport Checkpoint::restore_weights(Module& model, bool strict) const {
  const std::vector<Promotion> promotions = read_promotions(*this);
  const std::optional<std::pair<uint64_t, uint64_t>> draws = read_draws(*this);
  RestoreReport report = copy_into(model, targets_of(model, nullptr), false, strict);
  apply_promotions(promotions, model);
  if (draws && model.store() && strict) {
    model.store()->set_seed(draws->first);
    model.store()->draws.seek(draws->second);
  }
  return report;
}

void Checkpoint::restore(Module& model) const { restore_weights(model, true); }

RestoreReport Checkpoint::restore_matching(Module& model) const { return restore_weights(model, false); }

Bookmark Checkpoint::restore(Module& model, Optimizer& optimizer) const {
  const Counters counters = read_counters(*this);
  const std::vector<Promotion> promotions = read_promotions(*this);
  require_own_optimizer(model, optimizer);
  const std::vector<int64_t> counts = read_updates(optimizer, *this);
  const std::vector<Target> targets = targets_of(model, &optimizer, counts);
  for (const Target& target : targets)
    require(!target.set || target.is_optional || tensors.contains(target.name), "{}: it has no {}", source,
            target.name);
  const std::vector<Fp8Scale> fp8_scales = read_fp8_scales(model, *this);
  optimizer.transaction().abandon();
  copy_into(model, targets, true, true);
  apply_promotions(promotions, model);
  optimizer.transaction().updates().counts.write_bytes(counts.data());
  model.store()->fp8->scales.write_bytes(fp8_scales.data());
  optimizer.restore(counters.status, counters.scaler);
  model.store()->set_seed(counters.mask_seed);
  model.store()->draws.seek(counters.next_draw);
  random_state() = {counters.random.seed, counters.random.tensors_drawn, random_state().models_seeded};
  thread_draws(model.device()).seek(counters.next_thread_draw);
  return counters.bookmark;
}

bool Checkpoint::has_optimizer() const { return tensors.contains(fmt::format("{}steps", kRunPrefix)); }

StepStatus Checkpoint::status() const { return read_counters(*this).status; }

bool Checkpoint::is_filter(const std::string& name) const { return !no_filters_.contains(name); }

Tensor Checkpoint::get(const std::string& name) const { return read(name, is_filter(name)); }

void Checkpoint::set(const std::string& name, const Tensor& tensor) { write(name, tensor, is_filter(name)); }

Shape Checkpoint::shape_read(const std::string& name, bool as_filter) const {
  require(tensors.contains(name), "{}: it has no {}", source, name);
  const auto& [dtype, shape, bytes] = tensors.at(name);
  require(float_types().contains(dtype), "{}: {} must hold F32, F16 or BF16 values, not {} of shape {}", source, name,
          dtype, shape);
  require(std::ssize(bytes) == numel_of(shape) * size_of(float_types().at(dtype)),
          "{}: the bytes of {} do not fill its shape", source, name);
  return shape.size() == 4 && as_filter ? Shape{shape[0], shape[2], shape[3], shape[1]} : shape;
}

Tensor Checkpoint::read(const std::string& name, bool as_filter) const {
  const Shape wanted = shape_read(name, as_filter);
  const auto& [dtype, shape, bytes] = tensors.at(name);
  Tensor stored = Tensor::empty(shape, float_types().at(dtype));
  stored.write_bytes(bytes.data());
  stored = converted(stored, DType::kFloat32);
  if (shape.size() != 4 || !as_filter) return stored;
  Tensor ours = Tensor::empty(wanted);
  if (ours.numel() > 0) transpose(stored.data<float>(), ours.data<float>(), shape[0], shape[1], shape[2] * shape[3]);
  return ours;
}

void Checkpoint::write(const std::string& name, const Tensor& tensor, bool as_filter) {
  const Tensor ours = moved(converted(without_fetching(tensor), DType::kFloat32), Device::cpu());
  const Shape& shape = ours.shape();
  const bool permutes = shape.size() == 4 && as_filter;
  if (shape.size() == 4 && !as_filter) no_filters_.insert(name);
  StoredTensor& stored =
      tensors[name] = {"F32", permutes ? in_torch_layout(shape) : shape, std::vector<uint8_t>(ours.bytes())};
  if (!permutes || ours.numel() == 0) return ours.read_bytes(stored.bytes.data());
  transpose(static_cast<const float*>(own_address(ours)), reinterpret_cast<float*>(stored.bytes.data()), shape[0],
            shape[1] * shape[2], shape[3]);
}

}  // namespace mezzo
