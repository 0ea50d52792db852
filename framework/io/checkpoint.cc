#include "mezzo/framework/io/checkpoint.h"

#include <algorithm>

#include "mezzo/framework/io/run_state.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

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

bool is_of_a_parameter(std::string_view run_name) {
  run_name.remove_prefix(kRunPrefix.size());
  return run_name.starts_with("moment") || run_name.starts_with("average/");
}

}  // namespace

struct Checkpoint::Target {
  bool is_filter() const { return owner.impl().layout == FileLayout::kFilter; }

  std::string name;
  Tensor tensor;
  Tensor owner;  // the parameter or buffer whose layout it has
};

std::vector<Checkpoint::Target> Checkpoint::targets_of(const Module& model, const Optimizer* optimizer) {
  std::vector<Target> targets;
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) targets.push_back({name, tensor, tensor});
  }
  if (optimizer == nullptr) return targets;
  const Transaction& transaction = optimizer->transaction();
  const ModelState& state = whole_state_of(model, "a checkpoint with an optimizer");
  require(state.masters.shape() == transaction.model().masters.shape() &&
              state.parameters.size() == transaction.model().parameters.size(),
          "a checkpoint takes the whole model, after to(device, precision), and its own optimizer");
  require(!transaction.holds_average(),
          "the model holds its averaged weights; a checkpoint of them takes no optimizer");
  const Updates& updates = transaction.updates();
  for (size_t i = 0; i < state.parameters.size(); ++i) {
    const Slot& slot = state.parameters[i];
    const auto add = [&](const std::string& kind, const Tensor& flat) {
      targets.push_back({fmt::format("{}{}/{}", kRunPrefix, kind, slot.name), slot.part_of(flat), slot.tensor});
    };
    for (int k = 0; updates.group_of(i) != nullptr && k < updates.group_of(i)->rule.moments; ++k)
      add(fmt::format("moment{}", k + 1), updates.moments[k]);
    if (updates.is_averaged(i)) add("average", updates.average);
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
  const std::vector<Target> targets = targets_of(model, optimizer);
  int64_t bytes = 0;
  for (const Target& target : targets) bytes += target.tensor.bytes();
  for (const Target& target : targets) {
    const std::string& name = target.name;
    if (may_wait && bytes <= kSmallBytes && target.tensor.device().is_cuda()) {
      copies_.push_back({name, target.tensor.clone(), target.is_filter()});
    } else {
      write(name, target.tensor, target.is_filter());
    }
    // PyTorch's batch norm has this count, and does not use it when it has a momentum.
    if (name.ends_with(kVariance) && !name.starts_with(kRunPrefix))
      tensors[name.substr(0, name.size() - kVariance.size()) + "num_batches_tracked"] = stored_count(0);
  }
  if (!copies_.empty()) synchronize(model.device());
  write_promotions(model, *this);
  if (optimizer == nullptr) return;
  write_updates(*optimizer, *this);
  write_fp8_scales(model, *this);
  write_counters({optimizer->status(), optimizer->scaler(), random_state(), bookmark, model.store()->draws.seed},
                 *this);
}

void Checkpoint::fetch_copies() {
  for (const auto& [name, tensor, as_filter] : std::exchange(copies_, {})) write(name, tensor, as_filter);
}

// Everything is checked and converted before anything is changed.
RestoreReport Checkpoint::copy_into(const std::vector<Target>& targets, bool with_optimizer, bool strict) const {
  RestoreReport report;
  std::vector<std::pair<const Target*, Tensor>> copies;
  std::set<std::string_view> names;
  for (const Target& target : targets) {
    const std::string& name = target.name;
    const Shape& shape = target.tensor.shape();
    names.insert(name);
    if (!strict && !tensors.contains(name)) {
      report.missing.push_back(name);
      continue;
    }
    // Another's file does not say what is a filter. The model does, or else the shape.
    const bool fits_as_it_is =
        is_foreign_ && !target.is_filter() && tensors.contains(name) && tensors.at(name).shape == shape;
    const Tensor values = read(name, is_filter(name) && !fits_as_it_is);
    if (values.shape() == shape) {
      copies.emplace_back(&target, values);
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

  for (const auto& [target, values] : copies) {
    target->tensor.copy_from(values);
    if (target->is_filter() || values.rank() != 4) continue;
    const bool fits_either_way = is_foreign_ && values.shape() == in_torch_layout(values.shape());
    target->owner.impl().layout = fits_either_way ? FileLayout::kUndecided : FileLayout::kAsItIs;
  }
  return report;
}

void Checkpoint::restore(Module& model) const {
  const std::vector<Promotion> promotions = read_promotions(*this);
  copy_into(targets_of(model, nullptr), false, true);
  apply_promotions(promotions, model);
}

RestoreReport Checkpoint::restore_matching(Module& model) const {
  const std::vector<Promotion> promotions = read_promotions(*this);
  RestoreReport report = copy_into(targets_of(model, nullptr), false, false);
  apply_promotions(promotions, model);
  return report;
}

Bookmark Checkpoint::restore(Module& model, Optimizer& optimizer) const {
  const Counters counters = read_counters(*this);
  const std::vector<Promotion> promotions = read_promotions(*this);
  const std::vector<Target> targets = targets_of(model, &optimizer);
  for (const Target& target : targets) require(tensors.contains(target.name), "{}: it has no {}", source, target.name);
  const std::vector<int64_t> counts = read_updates(optimizer, *this);
  const std::vector<Fp8Scale> fp8_scales = read_fp8_scales(model, *this);
  optimizer.transaction().abandon();
  copy_into(targets, true, true);
  apply_promotions(promotions, model);
  optimizer.transaction().updates().counts.write_bytes(counts.data());
  model.store()->fp8->scales.write_bytes(fp8_scales.data());
  optimizer.restore(counters.status, counters.scaler);
  model.store()->set_seed(counters.mask_seed);
  random_state() = counters.random;
  return counters.bookmark;
}

bool Checkpoint::has_optimizer() const { return tensors.contains(fmt::format("{}steps", kRunPrefix)); }

StepStatus Checkpoint::status() const { return read_counters(*this).status; }

bool Checkpoint::is_filter(const std::string& name) const { return !no_filters_.contains(name); }

Tensor Checkpoint::get(const std::string& name) const { return read(name, is_filter(name)); }

void Checkpoint::set(const std::string& name, const Tensor& tensor) { write(name, tensor, is_filter(name)); }

Tensor Checkpoint::read(const std::string& name, bool as_filter) const {
  static const std::map<std::string, DType> kTypes = {
      {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}};
  require(tensors.contains(name), "{}: it has no {}", source, name);
  const auto& [dtype, shape, bytes] = tensors.at(name);
  require(kTypes.contains(dtype), "{}: {} must hold F32, F16 or BF16 values, not {} of shape {}", source, name, dtype,
          shape);
  Tensor stored = Tensor::empty(shape, kTypes.at(dtype));
  require(std::ssize(bytes) == stored.bytes(), "{}: the bytes of {} do not fill its shape", source, name);
  stored.write_bytes(bytes.data());
  stored = converted(stored, DType::kFloat32);
  if (shape.size() != 4 || !as_filter) return stored;
  Tensor ours = Tensor::empty({shape[0], shape[2], shape[3], shape[1]});
  if (ours.numel() > 0) transpose(stored.data<float>(), ours.data<float>(), shape[0], shape[1], shape[2] * shape[3]);
  return ours;
}

void Checkpoint::write(const std::string& name, const Tensor& tensor, bool as_filter) {
  const Tensor ours = moved(converted(tensor, DType::kFloat32), Device::cpu());
  const Shape& shape = ours.shape();
  const bool permutes = shape.size() == 4 && as_filter;
  if (shape.size() == 4 && !as_filter) no_filters_.insert(name);
  StoredTensor& stored =
      tensors[name] = {"F32", permutes ? in_torch_layout(shape) : shape, std::vector<uint8_t>(ours.bytes())};
  if (!permutes || ours.numel() == 0) return ours.read_bytes(stored.bytes.data());
  transpose(ours.data<const float>(), reinterpret_cast<float*>(stored.bytes.data()), shape[0], shape[1] * shape[2],
            shape[3]);
}

}  // namespace mezzo
