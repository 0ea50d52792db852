#include <cmath>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {
namespace {

struct Column {
  Unit unit;
  std::string_view suffix;  // of its JSON keys
  std::string_view title;
};
constexpr Column kColumns[] = {{Unit::kCudaCores, "", "CUDA cores"},
                               {Unit::kTensorCores, "_tensor", "Tensor Cores"},
                               {Unit::kTensorCoresFp32Sums, "_tensor_fp32_sums", "with FP32 sums"},
                               {Unit::kSparseTensorCores, "_tensor_sparse", "2:4 sparse"}};

template <class Work>
void for_each_math(Work work) {
  for (size_t i = 0; i < kMathNames.size(); ++i) work(static_cast<Math>(i));
}

// A precision, and the reason.
std::pair<std::string, std::string> recommendation_for(const Gpu& gpu) {
  if (gpu.architecture().empty()) return {"fp16", "every recent GPU has Tensor Cores for it"};
  if (!gpu.has_tensor_cores(Math::kFp16))
    return {"fp32", "without Tensor Cores, fp16 is only stored and computed in FP32, which saves memory alone"};
  const double gain =
      gpu.peak_tflops(Math::kFp16, Unit::kTensorCoresFp32Sums) / gpu.peak_tflops(Math::kFp32, Unit::kCudaCores);
  return {
      "fp16",
      fmt::format("its Tensor Cores run it {:.0f} times as fast as FP32{}", gain,
                  gpu.has_tensor_cores(Math::kBf16) ? ". bf16 is as fast, with a wider range and 3 fewer bits" : "")};
}

std::string architecture_of(const Gpu& gpu) {
  return gpu.architecture().empty() ? "unknown" : std::string(gpu.architecture());
}

Record record_of(const Gpu& gpu) {
  std::map<std::string, double> rates;
  std::map<std::string, double> peaks;
  std::map<std::string, double> ridges;
  for_each_math([&](Math math) {
    for (const auto& [unit, suffix, title] : kColumns) {
      if (gpu.multiply_adds(math, unit) == 0) continue;
      const std::string key = fmt::format("{}{}", name_of(math), suffix);
      rates[key] = gpu.multiply_adds(math, unit);
      peaks[key] = gpu.peak_tflops(math, unit);
      ridges[key] = gpu.ridge_flop_per_byte(math, unit);
    }
  });
  return {{"name", gpu.name},
          {"architecture", architecture_of(gpu)},
          {"capability", gpu.capability / 10.0},
          {"sm_count", int64_t{gpu.sm_count}},
          {"clock_ghz", gpu.clock_ghz},
          {"tensor_clock_ghz", gpu.clock_of(Unit::kTensorCores)},
          {"bus_bits", int64_t{gpu.bus_bits}},
          {"memory_clock_ghz", gpu.memory_clock_ghz},
          {"memory_gib", gpu.memory_gib},
          {"bandwidth_gb_s", gpu.bandwidth_gb_s()},
          {"multiply_adds_per_sm_clock", rates},
          {"peak_tflops", peaks},
          {"ridge_flop_per_byte", ridges},
          {"recommended_precision", recommendation_for(gpu).first}};
}

std::string peaks_of(const Gpu& gpu) {
  if (gpu.architecture().empty()) return "Mezzo has no rates for this architecture, so its peaks are unknown.\n";
  std::string titles = "    ";
  std::string units = "    ";
  for (const Column& column : kColumns) {
    titles += fmt::format("{:>23}", column.title);
    units += fmt::format("{:>9}{:>8}{:>6}", "MA", "TFLOPS", "ridge");
  }
  std::string rows;
  for_each_math([&](Math math) {
    rows += fmt::format("{:<4}", name_of(math));
    for (const Column& column : kColumns) {
      const int rate = gpu.multiply_adds(math, column.unit);
      rows += rate == 0 ? fmt::format("{:>23}", "-")
                        : fmt::format("{:9}{:8.1f}{:6.0f}", rate, gpu.peak_tflops(math, column.unit),
                                      gpu.ridge_flop_per_byte(math, column.unit));
    }
    rows += '\n';
  });
  return fmt::format(
      "Peak = SMs x clock x multiply-adds per SM and clock (MA) x 2. Ridge = peak / bandwidth, in FLOPs a "
      "byte.\n\n{}\n{}\n{}",
      titles, units, rows);
}

std::string describe(const Gpu& gpu) {
  const auto [precision, reason] = recommendation_for(gpu);
  const std::string obstacle = why_not_supported(gpu.capability, std::array{gpu.capability});
  return fmt::format(
      "{}: compute capability {:.1f} ({} architecture), {:.0f} GiB\n{} SMs at {:g} GHz{}\n"
      "Bandwidth = {} bits / 8 x {:g} GHz x 2 = {:.0f} GB/s\n{}\nRecommended: {}; {}.{}",
      gpu.name, gpu.capability / 10.0, architecture_of(gpu), gpu.memory_gib, gpu.sm_count, gpu.clock_ghz,
      gpu.tensor_clock_ghz > 0 ? fmt::format("; Tensor Cores are rated at {:g} GHz", gpu.tensor_clock_ghz) : "",
      gpu.bus_bits, gpu.memory_clock_ghz, gpu.bandwidth_gb_s(), peaks_of(gpu), precision, reason,
      obstacle.empty() ? "" : fmt::format("\nMezzo cannot train on it: {}.", obstacle));
}

std::string side_by_side(const std::vector<Gpu>& gpus) {
  constexpr std::pair<Math, Unit> kShown[] = {{Math::kFp64, Unit::kCudaCores},   {Math::kFp32, Unit::kCudaCores},
                                              {Math::kTf32, Unit::kTensorCores}, {Math::kFp16, Unit::kTensorCores},
                                              {Math::kBf16, Unit::kTensorCores}, {Math::kFp8, Unit::kTensorCores},
                                              {Math::kInt8, Unit::kTensorCores}};
  std::string text =
      fmt::format("Dense peaks in TFLOPS; from tf32 on, of Tensor Cores\n{:<17}{:>5}{:>6}", "", "SMs", "GB/s");
  for (const auto& [math, unit] : kShown) text += fmt::format("{:>8}", name_of(math));
  text += "  Use";
  for (const Gpu& gpu : gpus) {
    text += fmt::format("\n{:<17}{:5}{:6.0f}", gpu.name, gpu.sm_count, gpu.bandwidth_gb_s());
    for (const auto& [math, unit] : kShown)
      text += gpu.multiply_adds(math, unit) == 0 ? "       -" : fmt::format("{:8.1f}", gpu.peak_tflops(math, unit));
    text += "  " + recommendation_for(gpu).first;
  }
  return text;
}

std::vector<Gpu> gpus_named(const std::vector<std::string>& names) {
  std::vector<Gpu> gpus;
  for (const std::string& name : names) {
    if (name != "all") {
      gpus.push_back(find_gpu(name));
      continue;
    }
    for (const KnownGpu& known : known_gpus()) gpus.push_back(known.gpu);
  }
  return gpus;
}

}  // namespace

void device_command(const CliRequest& request, Console& console) {
  std::vector<Gpu> gpus = gpus_named(request.gpus);
  if (gpus.empty()) {
    const Device device = Device::parse(request.run.device());
    if (!device.is_cuda()) {
      console.notice(fmt::format("The CPU, with {}. --gpu NAME describes any of these:",
                                 describe_device(device, request.run.device())));
      const std::map<std::string, double> none;
      return console.result({{"name", "cpu"},
                             {"sm_count", int64_t{0}},
                             {"bandwidth_gb_s", NAN},
                             {"peak_tflops", none},
                             {"ridge_flop_per_byte", none}},
                            side_by_side(gpus_named({"all"})));
    }
    gpus.push_back(describe_gpu(device));
  }
  for (const Gpu& gpu : gpus) console.log(record_of(gpu));
  console.heading(gpus.size() == 1 ? describe(gpus.front()) : side_by_side(gpus));
}

}  // namespace mezzo
