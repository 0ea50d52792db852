#include "mezzo/framework/io/checkpoint.h"

#include <cmath>
#include <cstring>
#include <set>

#include "mezzo/framework/module/parameter_store.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/random.h"

namespace mezzo {
namespace {

// All that is not the model's lies under this, which no layer's name starts with.
constexpr std::string_view kRunPrefix = "run/";

struct Counters {
  StepStatus status;
  LossScaler scaler;
  RandomState random;
  Bookmark bookmark;

  // Each is a scalar of its own in the file. These names are part of the format.
  template <class Use>
  void for_each(Use use) {
    use("steps", status.steps);
    use("skipped_steps", status.skipped_steps);
    use("skips_in_a_row", status.skips_in_a_row);
    use("last_skipped_step", status.last_skipped_step);
    use("loss", status.loss);
    use("loss_total", status.loss_total);
    use("gradient_norm", status.gradient_norm);
    use("overflow", status.overflow);
    use("lr", status.lr);
    use("halted", status.halted);
    use("loss_scale", status.loss_scale);
    use("last_loss_scale", status.last_loss_scale);
    use("clean_steps", scaler.clean_steps);
    use("futile_skips", scaler.futile_skips);
    use("random_seed", random.seed);
    use("random_tensors_drawn", random.tensors_drawn);
    use("updates_before_epoch", bookmark.updates_before_epoch);
    use("loss_before_epoch", bookmark.loss_before_epoch);
    use("validated", bookmark.validated);
  }
};

template <class Field>
using Wide = std::conditional_t<std::is_floating_point_v<Field>, double, int64_t>;

template <class Field>
StoredTensor scalar(Field value) {
  const auto wide = static_cast<Wide<Field>>(value);
  const auto* bytes = reinterpret_cast<const uint8_t*>(&wide);
  return {std::is_floating_point_v<Field> ? "F64" : "I64", {}, {bytes, bytes + sizeof wide}};
}

std::string run_name(std::string_view name) { return fmt::format("{}{}", kRunPrefix, name); }
std::string moment_name(size_t moment, const std::string& parameter) {
  return fmt::format("{}moment{}/{}", kRunPrefix, moment + 1, parameter);
}

Counters counters_of(const Checkpoint& checkpoint) {
  require(checkpoint.has_optimizer(), "{}: it holds weights alone, with no optimizer", checkpoint.source);
  Counters counters;
  counters.for_each([&]<class Field>(std::string_view name, Field& field) {
    const auto found = checkpoint.tensors.find(run_name(name));
    require(found != checkpoint.tensors.end() && found->second.dtype == scalar(field).dtype &&
                found->second.bytes.size() == 8,
            "{}: {} is missing", checkpoint.source, run_name(name));
    Wide<Field> wide{};
    std::memcpy(&wide, found->second.bytes.data(), sizeof wide);
    field = static_cast<Field>(wide);
  });
  const StepStatus& status = counters.status;
  require(status.skipped_steps >= 0 && status.steps >= status.skipped_steps && std::isnormal(status.loss_scale),
          "{}: its counts of steps or its loss scale are impossible", checkpoint.source);
  counters.scaler.scale = status.loss_scale;
  return counters;
}

// A tensor of four axes is a convolution's weight: [out, height, width, in] here, and [out, in, height, width] there.
Shape in_torch_layout(const Shape& shape) {
  return shape.size() == 4 ? Shape{shape[0], shape[3], shape[1], shape[2]} : shape;
}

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

std::vector<NamedTensor> state_of(const Module& model) {
  std::vector<NamedTensor> state = model.parameters();
  std::ranges::move(model.buffers(), std::back_inserter(state));
  return state;
}

std::vector<NamedTensor> moments_of(const Module& model, const Optimizer& optimizer) {
  require(model.store() != nullptr && model.store()->masters.shape() == optimizer.moments().front().shape(),
          "a checkpoint takes the whole model, after to(device, precision), and its own optimizer");
  std::vector<NamedTensor> moments;
  for (size_t i = 0; i < optimizer.moments().size(); ++i) {
    for (const auto& [name, parameter] : model.parameters())
      moments.push_back({moment_name(i, name), slice_like(parameter, model.store()->masters, optimizer.moments()[i])});
  }
  return moments;
}

// Everything is checked and converted before anything is changed.
void copy_into(const std::vector<NamedTensor>& targets, const Checkpoint& checkpoint, bool with_moments) {
  std::vector<Tensor> values;
  std::set<std::string_view> names;
  for (const auto& [name, target] : targets) {
    names.insert(name);
    values.push_back(checkpoint.get(name));
    require(values.back().shape() == target.shape(), "{}: {} has shape {}, and the model's has {}", checkpoint.source,
            name, checkpoint.tensors.at(name).shape, in_torch_layout(target.shape()));
  }
  for (const auto& [name, tensor] : checkpoint.tensors) {
    const bool counts = name.starts_with(kRunPrefix) ? with_moments && name.starts_with(run_name("moment"))
                                                     : !name.ends_with("num_batches_tracked");
    require(!counts || names.contains(name), "{}: it has {:?}, which this model and optimizer have not",
            checkpoint.source, name);
  }
  for (size_t i = 0; i < targets.size(); ++i) targets[i].tensor.copy_from(values[i]);
}

}  // namespace

Checkpoint::Checkpoint(const Module& model) {
  constexpr std::string_view kVariance = "running_var";
  for (const auto& [name, tensor] : state_of(model)) {
    set(name, tensor);
    // PyTorch's batch norm has this count, and does not use it when it has a momentum.
    if (name.ends_with(kVariance))
      tensors[name.substr(0, name.size() - kVariance.size()) + "num_batches_tracked"] = scalar(0);
  }
}

Checkpoint::Checkpoint(const Module& model, const Optimizer& optimizer, const Bookmark& bookmark) : Checkpoint(model) {
  for (const auto& [name, moment] : moments_of(model, optimizer)) set(name, moment);
  Counters{optimizer.status(), optimizer.scaler(), random_state(), bookmark}.for_each(
      [&](std::string_view name, auto value) { tensors[run_name(name)] = scalar(value); });
}

void Checkpoint::restore(Module& model) const { copy_into(state_of(model), *this, false); }

Bookmark Checkpoint::restore(Module& model, Optimizer& optimizer) const {
  const Counters counters = counters_of(*this);
  std::vector<NamedTensor> targets = state_of(model);
  std::ranges::move(moments_of(model, optimizer), std::back_inserter(targets));
  copy_into(targets, *this, true);
  optimizer.restore(counters.status, counters.scaler);
  random_state() = counters.random;
  return counters.bookmark;
}

bool Checkpoint::has_optimizer() const { return tensors.contains(run_name("steps")); }

StepStatus Checkpoint::status() const { return counters_of(*this).status; }

Tensor Checkpoint::get(const std::string& name) const {
  static const std::map<std::string, DType> kTypes = {
      {"F32", DType::kFloat32}, {"F16", DType::kFloat16}, {"BF16", DType::kBFloat16}};
  require(tensors.contains(name), "{}: it has no {}", source, name);
  const auto& [dtype, shape, bytes] = tensors.at(name);
  require(kTypes.contains(dtype) && !bytes.empty(), "{}: {} must hold F32, F16 or BF16 values, not {} of shape {}",
          source, name, dtype, shape);
  Tensor stored = Tensor::empty(shape, kTypes.at(dtype));
  require(std::ssize(bytes) == stored.bytes(), "{}: the bytes of {} do not fill its shape", source, name);
  stored.write_bytes(bytes.data());
  stored = stored.to(DType::kFloat32);
  if (shape.size() != 4) return stored;
  Tensor ours = Tensor::empty({shape[0], shape[2], shape[3], shape[1]});
  transpose(stored.data<float>(), ours.data<float>(), shape[0], shape[1], shape[2] * shape[3]);
  return ours;
}

void Checkpoint::set(const std::string& name, const Tensor& tensor) {
  const Tensor ours = tensor.to(DType::kFloat32).to(Device::cpu());
  const Shape& shape = ours.shape();
  StoredTensor& stored = tensors[name] = {"F32", in_torch_layout(shape), std::vector<uint8_t>(ours.bytes())};
  if (shape.size() != 4) return ours.read_bytes(stored.bytes.data());
  transpose(ours.data<float>(), reinterpret_cast<float*>(stored.bytes.data()), shape[0], shape[1] * shape[2], shape[3]);
}

}  // namespace mezzo
