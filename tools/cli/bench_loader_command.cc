#include <fmt/format.h>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/recipe.h"

namespace mezzo {

void bench_loader_command(const Request& request, Console& console) {
  constexpr double kSeconds = 3;
  constexpr int kWarmUpBatches = 4;
  config::Run run = request.run;
  const Device device = Device::parse(run.device());
  const Dataset data = load_data(run, console);
  resolve_config(run, data);
  Loader loader(data.train, device, {.batch_size = run.batch_size(), .augment = true});
  const auto take_batch = [&] {
    loader.next();
    synchronize(device);
  };

  for (int i = 0; i < kWarmUpBatches; ++i) take_batch();
  const double start = seconds_since_start();
  int64_t images = 0;
  for (; seconds_since_start() < start + kSeconds; images += run.batch_size()) take_batch();
  const double rate = static_cast<double>(images) / (seconds_since_start() - start);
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
