// Fits a new head to a pretrained network, and then all of it at a lower rate.
// usage: fine_tune WEIGHTS DATA FILE.safetensors, where WEIGHTS is a file, a folder or hf:OWNER/NAME

#include <mezzo/mezzo.h>

#include <iostream>

using namespace mezzo;

int main(int argc, char** argv) try {
  if (argc != 4) throw InvalidInput("usage: fine_tune WEIGHTS DATA FILE.safetensors");
  const PretrainedWeights pretrained = PretrainedWeights::load(argv[1]);
  const ModelEntry& entry = model_entry(pretrained.card.model);

  // The images are prepared as the weights expect, and the classes are ours. None that they have trained on is held
  // out.
  ModelCard card = pretrained.card;
  const Dataset data =
      load_dataset(argv[2], {.image_size = card.format.width, .resizing = card.format.resizing, .record = card.record});
  card.record = std::make_shared<DataRecord>(data, card.record.get());
  card.classes = data.classes;
  card.format = data.train.format();
  const std::unique_ptr<Module> model = entry.build(card);
  model->to(Device::best());
  pretrained.restore(*model, card);

  const LossFunction loss = [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); };
  const auto fit = [&](float lr) {
    AdamW optimizer(*model, {.lr = lr});
    const TrainOptions options{
        .epochs = 2, .batch_size = std::min<int64_t>(32, data.train.size()), .statistics = card.statistics};
    std::cout << "top-1 " << train(*model, optimizer, data, loss, options).validation.top1 << "%\n";
  };
  model->freeze();
  model->layer(entry.head).unfreeze();
  fit(3e-3F);
  model->unfreeze();
  fit(1e-4F);

  // With its card, the file is one that `mezzo predict` and TrainedModel take.
  Checkpoint checkpoint(*model);
  card.attach_to(checkpoint);
  checkpoint.save(argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
