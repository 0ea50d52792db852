#include "mezzo/tools/cli/commands/workload.h"

#include <fmt/format.h>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

Sgd optimizer_for(Module& model, const config::Run& run, const Group& group) {
  model.to(device_of(run, group), precision_of(run));
  return Sgd(model, {.lr = 0.01F, .momentum = 0.9F, .weight_decay = 5e-4F});
}

Batch random_batch(int64_t count, const ModelCard& card, Device device) {
  // The device's first, so that a batch that cannot fit fails at once.
  const Shape shape{count, card.format.height, card.format.width, card.format.channels};
  const Tensor images = Tensor::empty(shape, DType::kFloat32, device);
  images.copy_from(random_normal(shape));
  std::vector<int32_t> labels(count);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int32_t>(random_bits(0, i) % card.classes.size());
  return {images, Tensor::from_labels(labels, device)};
}

}  // namespace

Workload::Workload(const config::Run& run, const Group& group)
    : name(run.has_model() ? run.model() : default_model(true)),
      side(run.image_size() > 0 ? run.image_size() : model_entry(name).benchmark.image_size),
      batch_size(run.has_batch_size()     ? run.batch_size()
                 : side > kSmallImageSize ? ModelEntry::Benchmark().batch_size
                                          : model_entry(name).benchmark.batch_size),
      model(model_entry(name).build(usual_card(name, side))),
      optimizer(optimizer_for(*model, run, group)),
      batch_(random_batch(batch_size, usual_card(name, side), model->device())) {
  optimizer.distribute(group);
}

void Workload::step() {
  optimizer.backward(cross_entropy((*model)(batch_.images), batch_.labels));
  optimizer.step();
}

std::string Workload::description(std::string_view requested_device) const {
  return fmt::format("{}, {} images of {}x{}, {} on {}", name, batch_size, side, side, name_of(model->precision()),
                     describe_device(model->device(), requested_device));
}

}  // namespace mezzo
