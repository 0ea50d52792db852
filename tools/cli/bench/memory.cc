#include "mezzo/tools/cli/bench/probes.h"
#include "mezzo/tools/cli/bench/table.h"

namespace mezzo {
namespace {

void report_bandwidth(Bench& bench, const std::string& what, double gb_s, double peak) {
  bench.row("bandwidth", {{"what", what}, {"gb_s", gb_s}, {"percent_of_peak", 100 * gb_s / peak}});
}

// Copies to and from the host cannot be part of a graph, so this times them one by one.
template <class Backend>
double transfer_gb_s(Backend cuda, void* to, const void* from, int64_t bytes) {
  std::array<double, 7> rates{};
  for (double& rate : rates) {
    const double start = seconds_since_start();
    queue_copy(cuda, to, from, bytes);
    wait_until_idle(cuda);
    rate = static_cast<double>(bytes) / (seconds_since_start() - start) / 1e9;
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

}  // namespace

void bench_elementwise_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  const int64_t count = bench.device.is_cuda() ? 1 << 27 : 1 << 22;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
    const Tensor x = bench.random({count}, dtype);
    const Tensor y = bench.random({count}, dtype);
    const auto report = [&](std::string_view what, int tensors, const std::function<void()>& work) {
      const double time = bench.microseconds(work);
      const double gb_s = static_cast<double>(tensors * x.bytes()) / time / 1e3;
      bench.row("elementwise", {{"what", std::string(what)},
                                {"type", std::string(name_of(dtype))},
                                {"elements_per_ns", static_cast<double>(count) / time / 1e3},
                                {"gb_s", gb_s},
                                {"percent_of_peak", 100 * gb_s / bench.gpu.bandwidth_gb_s()}});
    };
    report("add", 3, [&] { x + y; });
    report("relu", 2, [&] { relu(x); });
    report("gelu", 2, [&] { gelu(x); });
    if_cuda(bench.device, [&](auto cuda) {
      report(dtype == DType::kFloat32 ? "float multiply-add" : "half2 multiply-add", 2,
             [&] { multiply_add_chain(cuda, x, false); });
    });
  }
  if_cuda(bench.device, [&](auto cuda) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
      const Tensor x = bench.random({count / 4}, dtype);
      const bool is_float = dtype == DType::kFloat32;
      const double tflops = 2e-6 * kLongChain * static_cast<double>(x.numel()) /
                            bench.microseconds([&] { multiply_add_chain(cuda, x, true); });
      bench.row("arithmetic",
                {{"type", is_float ? "float" : "half2"},
                 {"tflops", tflops},
                 {"percent_of_peak",
                  100 * tflops / bench.gpu.peak_tflops(is_float ? Math::kFp32 : Math::kFp16, Unit::kCudaCores)}});
    }
  });
}

void bench_memory_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  report_bandwidth(bench, "copy", bench.copy_gb_s(), bench.gpu.bandwidth_gb_s());
  if_cuda(bench.device, [&](auto cuda) {
    constexpr int64_t kBytes = int64_t{1} << 27;
    const Tensor on_gpu = Tensor::zeros({kBytes}, DType::kUInt8, bench.device);
    const Tensor pageable = Tensor::zeros({kBytes}, DType::kUInt8);
    const std::shared_ptr<void> pinned = pinned_memory(cuda, kBytes);
    report_bandwidth(bench, "to pinned host", transfer_gb_s(cuda, pinned.get(), on_gpu.data(), kBytes), 0);
    report_bandwidth(bench, "from pinned host", transfer_gb_s(cuda, on_gpu.data(), pinned.get(), kBytes), 0);
    report_bandwidth(bench, "from pageable host", transfer_gb_s(cuda, on_gpu.data(), pageable.data(), kBytes), 0);
    for (const auto& [level, name] : {std::pair{MemoryLevel::kShared, "shared memory"},
                                      {MemoryLevel::kL2, "L2"},
                                      {MemoryLevel::kDevice, "device memory"}}) {
      const double cycles = load_latency(cuda, level, bench.device);
      bench.row("latency", {{"level", name}, {"cycles", cycles}, {"ns", cycles / bench.gpu.clock_ghz}});
    }
  });
}

}  // namespace mezzo
