#include "mezzo/tools/cli/commands/workload.h"

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/gpt2.h"
#include "mezzo/models/llama.h"
#include "mezzo/models/lora/lora.h"
#include "mezzo/models/onnx/onnx_model.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

Tensor random_ids(const Shape& shape, int64_t kinds, uint64_t key, Device device) {
  // The device's first, so that a batch that cannot fit fails at once.
  Tensor ids = Tensor::empty(shape, DType::kInt32, device);
  std::vector<int32_t> values(ids.numel());
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<int32_t>(random_bits(key, i) % kinds);
  ids.write_bytes(values.data());
  return ids;
}

Tensor random_values(const Shape& shape, Device device) {
  Tensor values = Tensor::empty(shape, DType::kFloat32, device);
  if (!device.is_planned()) values.copy_from(random_normal(shape));
  return values;
}

Batch random_images(int64_t count, const ModelCard& card, Device device) {
  return {random_values({count, card.format.height, card.format.width, card.format.channels}, device),
          random_ids({count}, std::ssize(card.classes), 0, device)};
}

// Of its matrices, so it is within the vocabulary. One of a few rows is for classes or segments.
int64_t fewest_rows(const Module& model) {
  int64_t fewest = 0;
  for (const auto& [name, parameter] : model.parameters()) {
    if (parameter.rank() == 2 && parameter.size(0) > 2 && (fewest == 0 || parameter.size(0) < fewest))
      fewest = parameter.size(0);
  }
  return std::max<int64_t>(fewest, 2);
}

void prepare(Module& model, const config::Run& run, int64_t lora_rank, Device device) {
  if (lora_rank > 0) add_lora(model, {.rank = lora_rank});
  set_up_model(run, model, device);
}

}  // namespace

Workload::Workload(const CliRequest& request, const Group& group) : run(request.run) {
  if (!run.has_model()) run.set_model(default_model(true));
  const Device device =
      request.plans ? Device::planned(request.gpus.empty() ? "h100" : request.gpus[0]) : device_of(run, group);
  is_onnx_file(run.model()) ? import_model(request, device) : build_model(request, device);
}

// An axis that may vary is the batch's if it comes first, else an image's side or the length.
void Workload::import_model(const CliRequest& request, Device device) {
  auto imported = std::make_unique<OnnxModel>(run.model());
  prepare(*imported, run, request.lora_rank, device);
  for (const auto& [name, dtype, declared] : imported->inputs()) {
    Shape shape = declared;
    if (!run.has_batch_size())
      run.set_batch_size(!shape.empty() && shape[0] > 0 ? shape[0] : model_entry(run.model()).benchmark.batch_size);
    const Size2 sides = run.image_size() > 0 ? image_size_of(run) : 224;
    const Shape wanted = shape.size() == 4 ? Shape{run.batch_size(), sides.height, sides.width, 3}
                                           : Shape{run.batch_size(), request.length > 0 ? request.length : 128};
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const bool is_asked =
          axis == 0 || (shape.size() == 4 ? run.image_size() > 0 && axis < 3 : request.length > 0 && axis == 1);
      if (shape[axis] < 0 || is_asked) shape[axis] = wanted[std::min(axis, wanted.size() - 1)];
    }
    if (shape.size() == 4) size = {shape[1], shape[2]};
    if (shape.size() != 4 && shape.size() >= 2) length = shape[1];
    // 1 is an id of any table, and hides nothing as a mask. But equal tokens would draw less power than real ones.
    const bool has_tokens = inputs_.empty() && shape.size() == 2;
    inputs_.push_back(is_floating(dtype) ? random_values(shape, device)
                      : has_tokens       ? random_ids(shape, fewest_rows(*imported), 1, device).to(dtype)
                                         : Tensor::full(shape, 1, dtype, device));
  }
  if (size.height > 0) length = 0;
  batch_.labels = Tensor::zeros({run.batch_size()}, DType::kInt32, device);
  model = std::move(imported);
}

void Workload::build_model(const CliRequest& request, Device device) {
  const ModelEntry& entry = model_entry(run.model());
  if (entry.context > 0) {
    constexpr int64_t kUsualLength = 2048;
    length = request.length > 0 ? request.length : std::min(entry.context, kUsualLength);
    require(run.image_size() == 0, "--image-size: {} takes tokens; use --length", entry.name);
    require(length <= entry.context, "--length: {} takes at most {} tokens", entry.name, entry.context);
  } else {
    size = run.image_size() > 0 ? image_size_of(run) : entry.benchmark.image_size;
    require(request.length == 0, "--length: {} takes images; use --image-size", entry.name);
  }
  const ModelCard card = usual_card(entry.name, size);
  const bool is_enlarged = !card.small_images && entry.benchmark.image_size <= kSmallImageSize;
  if (!run.has_batch_size())
    run.set_batch_size(is_enlarged ? ModelEntry::Benchmark().batch_size : entry.benchmark.batch_size);
  model = new_model(run, card, request.plans);
  prepare(*model, run, request.lora_rank, device);
  const Shape rows{run.batch_size(), length};
  batch_ = length > 0
               ? Batch{random_ids(rows, entry.vocabulary, 1, device), random_ids(rows, entry.vocabulary, 0, device)}
               : random_images(run.batch_size(), card, device);
}

// The rates are low, because the batch is always the same.
Optimizer Workload::make_optimizer(const Group& group) const {
  config::Run own = run;
  config::Optimizer& rule = *own.mutable_optimizer();
  rule.set_nesterov(false);
  rule.set_decays_vectors(true);
  own.mutable_schedule()->set_decay(config::Schedule::constant);
  own.mutable_schedule()->set_warmup(0);
  resolve_optimizer(own);
  rule.set_lr(rule.kind() == config::Optimizer::sgd ? 0.01F : 1e-4F);
  // As in the peer of `make bench`: the size of the gradients changes the power that a GPU draws.
  if (model_entry(run.model()).wants_adamw && !run.has_loss_scale()) own.mutable_loss_scale()->set_initial(1024);
  Optimizer optimizer = mezzo::make_optimizer(own, *model, 1);
  optimizer.distribute(group);
  return optimizer;
}

Tensor Workload::loss() const {
  if (auto* imported = dynamic_cast<OnnxModel*>(model.get())) {
    const Tensor output = imported->run(inputs_).front();
    return output.rank() == 2 && output.size(0) == run.batch_size() && output.size(1) > 1
               ? cross_entropy(output, batch_.labels)
               : mean(pow(output, 2));
  }
  if (auto* llama = dynamic_cast<Llama*>(model.get())) return llama->loss(batch_.images, batch_.labels);
  const Tensor logits = (*model)(batch_.images);
  return length > 0 ? next_token_loss(logits, batch_.labels) : cross_entropy(logits, batch_.labels);
}

void Workload::step(Optimizer& optimizer) const {
  for (uint32_t batch = 1; batch < run.accumulate(); ++batch) optimizer.accumulate(loss());
  optimizer.backward(loss());
  optimizer.step();
}

std::string Workload::description() const {
  return fmt::format(
      "{}, {} {}, {} on {}", run.model(), run.batch_size(),
      length > 0 ? fmt::format("rows of {} tokens", length) : fmt::format("images of {}x{}", size.height, size.width),
      name_of(model->precision()), describe_device(model->device(), run.device()));
}

}  // namespace mezzo
