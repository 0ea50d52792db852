// Fine-tunes the encoder of google/flan-t5-small, which overflows FP16 on ordinary sentences, in FP16 and in FP32. The
// FP16 run gets no hint: it heals. It fails unless that run follows FP32's loss and keeps most of its work in FP16.
// usage: t5 model.safetensors examples/t5/reviews.safetensors

#include <iomanip>
#include <iostream>

#include "encoder.h"

using namespace mezzo;

namespace {

constexpr int64_t kEpochs = 4;
constexpr int64_t kBatch = 8;

struct Outcome {
  std::vector<double> losses;  // of each epoch
  double fp16_share = 0;
};

// By multiply-adds for each token.
double fp16_share_of_products(Module& model, int64_t length) {
  double in_fp16 = 0;
  double all = 0;
  for (const Site& site : model.sites()) {
    const int64_t work = site.op == "linear"      ? model.layer(site.layer).parameter_count()
                         : site.op == "attention" ? 2 * length * t5::kInner
                                                  : 0;
    all += static_cast<double>(work);
    if (site.input == DType::kFloat16) in_fp16 += static_cast<double>(work);
  }
  return in_fp16 / all;
}

Outcome fine_tune(const Checkpoint& weights, const Tensor& ids, const Tensor& labels, Precision precision) {
  manual_seed(0);
  const Device device = Device::best();
  t5::Classifier model(static_cast<int>(ids.size(1)), 2, device);
  model.to(device, precision);
  const RestoreReport report = weights.restore_matching(model);
  if (report.missing != std::vector<std::string>{"head.weight", "head.bias"} || !report.mismatched.empty())
    throw InvalidInput(weights.source + ": these are not the weights of flan-t5-small");

  const Samples reviews{ids.size(0), [&](int64_t index, int64_t) {
                          return Sample{select(ids, 0, index).to(DType::kInt32),
                                        select(labels, 0, index).to(DType::kInt32)};
                        }};
  const LossFunction loss = [](const Tensor& logits, const Tensor& truth) { return cross_entropy(logits, truth); };
  // The run is too short to spend steps on finding a scale.
  const LossScaleOptions scale =
      precision == Precision::kFp16 ? LossScaleOptions{.initial = 1024} : LossScaleOptions::none();
  AdamW optimizer(model, {.lr = 2e-4F, .loss_scale = scale});
  Outcome outcome;
  train(model, optimizer, reviews, {}, loss, {.epochs = kEpochs, .batch_size = kBatch},
        {.on_epoch = [&](const Progress& progress) { outcome.losses.push_back(progress.loss); },
         .on_healing = [](const Healing& healing) { std::cout << healing.message() << '\n'; }});
  outcome.fp16_share = fp16_share_of_products(model, ids.size(1));
  return outcome;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw InvalidInput("usage: t5 model.safetensors reviews.safetensors");
  const Checkpoint weights = Checkpoint::load(argv[1]);
  const Checkpoint reviews = Checkpoint::load(argv[2]);
  const Outcome half = fine_tune(weights, reviews.get("ids"), reviews.get("labels"), Precision::kFp16);
  const Outcome exact = fine_tune(weights, reviews.get("ids"), reviews.get("labels"), Precision::kFp32);
  bool good = half.fp16_share >= 0.8;
  for (size_t i = 0; i < exact.losses.size(); ++i) {
    std::cout << "epoch " << i + 1 << ": loss " << half.losses[i] << " in FP16, " << exact.losses[i] << " in FP32\n";
    good = good && std::abs(half.losses[i] / exact.losses[i] - 1) <= 0.02;
  }
  std::cout << std::setprecision(3) << 100 * half.fp16_share << "% of the matmul work stays in FP16\n";
  return good ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
