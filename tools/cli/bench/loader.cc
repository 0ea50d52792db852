#include <fmt/format.h>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

constexpr double kSeconds = 2;

struct Rate {
  bool on_gpu;
  double images_per_second;

  std::string decoder() const { return on_gpu ? "nvJPEG" : "libjpeg-turbo"; }
};

Rate loader_rate(const ImageSet& set, Device device, int64_t batch_size, bool decode_on_gpu) {
  constexpr int kWarmUpBatches = 8;
  Loader loader(set, device,
                {.batch_size = batch_size,
                 .augment = true,
                 .decode_on_gpu = decode_on_gpu,
                 .augmentation = {.mirroring = Mirroring::kOn}});
  const auto take_batch = [&] {
    loader.next();
    synchronize(device);
  };

  for (int i = 0; i < kWarmUpBatches; ++i) take_batch();
  const double start = seconds_since_start();
  int64_t images = 0;
  for (; seconds_since_start() < start + kSeconds; images += batch_size) take_batch();
  return {loader.decodes_on_gpu(), static_cast<double>(images) / (seconds_since_start() - start)};
}

}  // namespace

void bench_loader_command(const CliRequest& request, Console& console) {
  config::Run run = request.run;
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run, data_options(run, console.notifier()));
  resolve_config(run, data);
  const Rate rate = loader_rate(data.train, device, run.batch_size(), true);
  if (rate.on_gpu) {
    const Rate other = loader_rate(data.train, device, run.batch_size(), false);
    console.result({{"event", "decoder"}, {"decoder", other.decoder()}, {"images_per_s", other.images_per_second}},
                   fmt::format("{:.0f} images/s with {} alone", other.images_per_second, other.decoder()));
  }
  const bool streams = data.train.streams();
  const std::string source = streams ? "files" : "memory";
  console.result({{"source", source},
                  {"decoder", streams ? rate.decoder() : "none"},
                  {"batch", int64_t{run.batch_size()}},
                  {"image_size", data.train.width},
                  {"threads", int64_t{thread_count()}},
                  {"device", device.name()},
                  {"images_per_s", rate.images_per_second}},
                 fmt::format("{:.0f} images/s of {}x{} from {}{}, with {} threads, to {}", rate.images_per_second,
                             data.train.height, data.train.width, source, streams ? " by " + rate.decoder() : "",
                             thread_count(), device.name()));
}

}  // namespace mezzo
