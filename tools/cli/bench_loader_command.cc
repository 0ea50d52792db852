#include <fmt/format.h>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/nvjpeg_rate.h"
#include "mezzo/tools/cli/recipe.h"

namespace mezzo {
namespace {

constexpr double kSeconds = 2;

double loader_rate(const ImageSet& set, Device device, int64_t batch_size) {
  constexpr int kWarmUpBatches = 4;
  Loader loader(set, device, {.batch_size = batch_size, .augment = true});
  const auto take_batch = [&] {
    loader.next();
    synchronize(device);
  };

  for (int i = 0; i < kWarmUpBatches; ++i) take_batch();
  const double start = seconds_since_start();
  int64_t images = 0;
  for (; seconds_since_start() < start + kSeconds; images += batch_size) take_batch();
  return static_cast<double>(images) / (seconds_since_start() - start);
}

void compare_with_nvjpeg(std::span<const std::string> batch, Device device, Console& console) {
  for (const NvjpegBackend backend : {NvjpegBackend::kHardware, NvjpegBackend::kCudaCores}) {
    const std::string name = backend == NvjpegBackend::kHardware ? "hardware" : "cuda_cores";
    try {
      if_cuda(device, [&](auto cuda) {
        const double rate = nvjpeg_rate(cuda, backend, batch, kSeconds);
        console.result({{"event", "nvjpeg"}, {"backend", name}, {"images_per_s", rate}},
                       fmt::format("{:.0f} images/s for nvJPEG ({}), decoding alone", rate, name));
      });
    } catch (const Error& error) {
      console.notice(fmt::format("No figure for nvJPEG ({}): {}", name, error.what()));
    }
  }
}

}  // namespace

void bench_loader_command(const Request& request, Console& console) {
  config::Run run = request.run;
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run, console);
  resolve_config(run, data);
  const double rate = loader_rate(data.train, device, run.batch_size());
  if (data.train.streams()) compare_with_nvjpeg(std::span(data.train.files).first(run.batch_size()), device, console);
  const std::string source = data.train.streams() ? "files" : "memory";
  console.result({{"source", source},
                  {"batch", int64_t{run.batch_size()}},
                  {"image_size", data.train.width},
                  {"threads", int64_t{thread_count()}},
                  {"device", device.name()},
                  {"images_per_s", rate}},
                 fmt::format("{:.0f} images/s of {}x{} from {}, with {} threads, to {}", rate, data.train.width,
                             data.train.height, source, thread_count(), device.name()));
}

}  // namespace mezzo
