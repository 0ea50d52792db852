#include <algorithm>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/recipe.h"

namespace mezzo {
namespace {

struct Workload {
  std::string model;
  int64_t batch;
  int64_t side;
  int64_t classes;
};

// The defaults are the workloads of docs/performance.md.
Workload workload_of(const config::Run& run) {
  const std::string model = run.has_model() ? run.model() : "resnet20";
  const bool large = model == "resnet34" || model == "resnet50" || model == "resnet101";
  const int64_t side = run.image_size() > 0 ? run.image_size() : large ? 224 : 32;
  const int64_t batch = large || side > kSmallImageSize ? 256 : model == "resnet18" ? 512 : 128;
  return {model, run.has_batch_size() ? run.batch_size() : batch, side, side > kSmallImageSize ? 1000 : 10};
}

Batch random_batch(const Workload& workload, Device device) {
  // The device's first, so that a batch that cannot fit fails at once.
  const Shape shape{workload.batch, workload.side, workload.side, 3};
  const Tensor images = Tensor::empty(shape, DType::kFloat32, device);
  images.copy_from(random_normal(shape));
  std::vector<int32_t> labels(workload.batch);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int32_t>(random_bits(0, i) % workload.classes);
  return {images, Tensor::from_labels(labels, device)};
}

// The median of seven trials. A trial in which a step is skipped does not count, because it leaves out the update.
double milliseconds_per_step(CapturedStep& step, const Optimizer& optimizer, int steps_per_trial) {
  std::vector<double> times;
  for (StepStatus before = optimizer.status(); times.size() < 7;) {
    const double start = seconds_since_start();
    for (int i = 0; i < steps_per_trial; ++i) step();
    const StepStatus after = optimizer.status();
    require<Diverged>(!after.halted, "the benchmark's steps are not finite at any loss scale");
    if (after.skipped_steps == before.skipped_steps)
      times.push_back((seconds_since_start() - start) * 1e3 / steps_per_trial);
    before = after;
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

}  // namespace

void bench_step_command(const Request& request, Console& console) {
  const config::Run& run = request.run;
  check_config(run);
  const Workload workload = workload_of(run);
  const Device device = Device::parse(run.device());
  const ExecutionScope execution({.deterministic = run.deterministic(), .fuse = request.fuse});
  ResNet model(workload.model, {.classes = workload.classes, .small_images = workload.side <= kSmallImageSize});
  model.to(device, precision_of(run));
  Sgd optimizer(model, {.lr = 0.01F, .momentum = 0.9F, .weight_decay = 5e-4F});
  const Batch batch = random_batch(workload, device);
  CapturedStep step(device, [&] {
    optimizer.backward(cross_entropy(model(batch.images), batch.labels));
    optimizer.step();
  });

  step();
  synchronize(device);
  const double first_step_seconds = seconds_since_start();
  reset_peak_memory(device);
  step();  // records the graph
  synchronize(device);
  const double start = seconds_since_start();
  step();
  synchronize(device);
  const double milliseconds = milliseconds_per_step(step, optimizer, seconds_since_start() - start < 0.1 ? 10 : 1);
  const double rate = static_cast<double>(workload.batch) / milliseconds * 1e3;
  const double peak_gib = static_cast<double>(memory_use(device).peak) * 0x1p-30;

  if (request.explain) explain_kernels(console);
  const std::string precision(name_of(model.precision()));
  console.result({{"model", workload.model},
                  {"batch", workload.batch},
                  {"image_size", workload.side},
                  {"precision", precision},
                  {"device", device.name()},
                  {"ms", milliseconds},
                  {"images_per_s", rate},
                  {"peak_gib", peak_gib},
                  {"first_step_s", first_step_seconds}},
                 fmt::format("{}, {} images of {}x{}, {} on {}\n{:.3f} ms a step, {:.0f} images/s, peak {:.2f} GiB, "
                             "first step after {:.1f} s",
                             workload.model, workload.batch, workload.side, workload.side, precision,
                             describe_device(device, run.device()), milliseconds, rate, peak_gib, first_step_seconds));
}

}  // namespace mezzo
