// Trains one autoencoder four ways on the embedded sample, and prints each one's held-out error as it learns.
//
// Its loss is a mean over every pixel of a batch, so each pixel's gradient is tiny, and its rate is small next to its
// weights. Dense predictions and fine-tuning commonly have these two traits. It takes seconds on a GPU, and
// about a quarter of an hour on two CPU cores.

#include <mezzo/mezzo.h>

#include <iomanip>
#include <iostream>

using namespace mezzo;

namespace {

constexpr int kSteps = 12000;
constexpr int kStepsPerPoint = 1000;

struct Variant {
  const char* name;
  Precision precision;
  bool scales_loss;
  bool keeps_masters;
};

Sequential make_autoencoder() {
  Sequential model;
  const std::vector<int64_t> widths = {784, 128, 64, 64, 32, 64, 64, 128, 784};
  for (size_t i = 1; i < widths.size(); ++i) {
    model.append(Linear(widths[i - 1], widths[i]));
    if (i + 1 < widths.size()) model.append(Lambda(sigmoid));
  }
  return model;
}

Tensor squared_error(Module& model, const Batch& batch) {
  const Tensor pixels = reshape(batch.images, {-1, 784});
  const Tensor error = model(pixels) - pixels;
  return mean(error * error);
}

void run(const Variant& variant, const Dataset& data, Device device) {
  manual_seed(0);
  Sequential model = make_autoencoder();
  model.to(device, variant.precision);
  const LossScaleOptions scale = variant.scales_loss ? LossScaleOptions() : LossScaleOptions::none();
  AdamW optimizer(model, {.lr = 3e-5F, .weight_decay = 0, .loss_scale = scale});
  Loader loader(data.train, device, {.batch_size = 1024});
  const Batch held_out =
      Loader(data.validation, device,
             {.batch_size = data.validation.size(), .shuffle = false, .statistics = measure_pixels(data.train)})
          .next();

  CapturedStep step(device, [&] {
    optimizer.backward(squared_error(model, loader.next()));
    optimizer.step();
    if (variant.keeps_masters) return;
    for (const auto& [name, weight] : model.parameters()) weight.copy_from(weight.to(DType::kFloat16));
  });
  std::cout << std::left << std::setw(28) << variant.name << std::fixed << std::setprecision(3);
  for (int done = 0; done <= kSteps; ++done) {
    if (done % kStepsPerPoint == 0) std::cout << ' ' << squared_error(model, held_out).item() << std::flush;
    if (done < kSteps) step();
  }
  std::cout << '\n';
}

}  // namespace

int main() try {
  const Dataset data = sample_dataset();
  std::cout << "Held-out mean squared error, every " << kStepsPerPoint << " steps\n";
  for (const Variant& variant :
       {Variant{"FP32", Precision::kFp32, false, true}, Variant{"Mixed precision", Precision::kFp16, true, true},
        Variant{"FP16 without loss scaling", Precision::kFp16, false, true},
        Variant{"FP16 without master weights", Precision::kFp16, true, false}}) {
    run(variant, data, Device::best());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
