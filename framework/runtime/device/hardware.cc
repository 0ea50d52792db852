#include "mezzo/framework/runtime/device/hardware.h"

#include <algorithm>
#include <cctype>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// Multiply-adds per SM and clock, in the order of Math.
using Rates = std::array<int, kMathNames.size()>;

struct Architecture {
  int capability;
  std::string_view name;
  Rates cuda_cores;
  Rates tensor_cores;
};

// clang-format off
constexpr Architecture kArchitectures[] = {
    //                  fp64 fp32 tf32 fp16 bf16 fp8 int8   fp64 fp32  tf32  fp16  bf16   fp8  int8  int4   int1
    { 61, "Pascal",    {   4, 128,   0,   2,   0,  0, 512}, {}},
    { 70, "Volta",     {  32,  64,   0, 128,   0,  0, 256}, {  0,   0,    0,  512}},
    { 75, "Turing",    {   2,  64,   0, 128,   0,  0, 256}, {  0,   0,    0,  512,    0,    0, 1024, 2048,  8192}},
    { 80, "Ampere",    {  32,  64,   0, 256, 128,  0, 256}, { 64,   0,  512, 1024, 1024,    0, 2048, 4096, 16384}},
    { 86, "Ampere",    {   2, 128,   0, 128, 128,  0, 256}, {  0,   0,  256,  512,  512,    0, 1024, 2048,  8192}},
    { 89, "Ada",       {   2, 128,   0, 128, 128,  0, 256}, {  0,   0,  256,  512,  512, 1024, 1024, 2048}},
    { 90, "Hopper",    {  64, 128,   0, 256, 256,  0, 256}, {128,   0, 1024, 2048, 2048, 4096, 4096}},
    {100, "Blackwell", {  64, 128,   0, 128, 128,  0, 256}, { 64,   0, 2048, 4096, 4096, 8192, 8192}},
    {120, "Blackwell", {   2, 128,   0, 128, 128,  0, 256}, {  0,   0,  256,  512,  512, 1024, 1024}},
};
// clang-format on

const Architecture* architecture_of(int capability) {
  const auto* found = std::ranges::find(kArchitectures, capability, &Architecture::capability);
  return found == std::end(kArchitectures) ? nullptr : found;
}

std::string letters_and_digits(std::string_view text) {
  std::string kept;
  for (const unsigned char c : text) {
    if (std::isalnum(c) != 0) kept += static_cast<char>(std::tolower(c));
  }
  return kept;
}

}  // namespace

std::string_view Gpu::architecture() const {
  const Architecture* found = architecture_of(capability);
  return found == nullptr ? "" : found->name;
}

int Gpu::multiply_adds(Math math, Unit unit) const {
  const Architecture* found = architecture_of(capability);
  if (found == nullptr) return 0;
  const auto column = static_cast<size_t>(math);
  if (unit == Unit::kCudaCores) return found->cuda_cores[column];
  const auto is = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  // The smaller Turing chips have no Tensor Cores.
  constexpr std::string_view kWithout[] = {"GTX",  "MX450", "MX550", "T400",  "T500",
                                           "T550", "T600",  "T1000", "T1200", "T2000"};
  if (capability == 75 && std::ranges::any_of(kWithout, is)) return 0;

  const bool sums_in_fp32 = math == Math::kTf32 || math == Math::kBf16 ||
                            (unit == Unit::kTensorCoresFp32Sums && (math == Math::kFp16 || math == Math::kFp8));
  const int dense = found->tensor_cores[column] / (sums_in_fp32 && (is("GeForce") || is("A10G")) ? 2 : 1);
  if (unit == Unit::kTensorCoresFp32Sums) return math >= Math::kTf32 && math <= Math::kFp8 ? dense : 0;
  if (unit == Unit::kTensorCores) return dense;
  return capability >= 80 && math != Math::kFp64 && math != Math::kInt1 ? 2 * dense : 0;
}

Gpu describe_gpu(Device device) {
  Gpu gpu;
  require(if_cuda(device, [&](auto cuda) { gpu = active_gpu(cuda); }), "the CPU is not a GPU");
  return gpu;
}

std::span<const KnownGpu> known_gpus() {
  // Clocks are the rated boost clocks.
  static const KnownGpu cards[] = {
      {"gtx1080", {"GeForce GTX 1080", 61, 20, 1.733, 256, 5.005, 8}},
      {"v100", {"V100 SXM2", 70, 80, 1.53, 4096, 0.877, 32}},
      {"t4", {"T4", 75, 40, 1.59, 256, 5.001, 16}},
      {"a100-40gb", {"A100 SXM4 40GB", 80, 108, 1.41, 5120, 1.215, 40}},
      {"a100-80gb", {"A100 SXM4 80GB", 80, 108, 1.41, 5120, 1.593, 80}},
      {"a10g", {"A10G", 86, 80, 1.71, 384, 6.251, 24}},
      {"rtx3090", {"GeForce RTX 3090", 86, 82, 1.695, 384, 9.751, 24}},
      {"rtx4090", {"GeForce RTX 4090", 89, 128, 2.52, 384, 10.501, 24}},
      {"h100", {"H100 SXM5", 90, 132, 1.98, 5120, 2.619, 80, 1.83}},
      {"h200", {"H200 SXM5", 90, 132, 1.98, 6016, 3.201, 141, 1.83}},
      {"b200", {"B200", 100, 148, 1.98, 8192, 3.9, 192, 1.86}},
      {"rtx5090", {"GeForce RTX 5090", 120, 170, 2.407, 512, 14.001, 32}},
  };
  return cards;
}

Gpu find_gpu(std::string_view name) {
  const std::string wanted = letters_and_digits(name);
  std::vector<std::string_view> keys;
  for (const auto& [key, gpu] : known_gpus()) {
    if (wanted == letters_and_digits(key) || wanted == letters_and_digits(gpu.name) ||
        (wanted == "h100sxm" && key == "h100"))
      return gpu;
    keys.push_back(key);
  }
  fail("'{}' is not a known GPU; use {}", name, fmt::join(keys, ", "));
}

Gpu with_rated_clock(Gpu gpu) {
  for (const auto& [key, known] : known_gpus()) {
    if (known.capability == gpu.capability && known.sm_count == gpu.sm_count && known.tensor_clock_ghz < gpu.clock_ghz)
      gpu.tensor_clock_ghz = known.tensor_clock_ghz;
  }
  return gpu;
}

// A newer GPU runs machine code of its own major version, or compiles the PTX of the newest.
std::string why_not_supported(int capability, std::span<const int> compiled_for) {
  constexpr int kOldest = 75;
  if (capability < kOldest)
    return fmt::format("its compute capability is {:.1f}, and Mezzo needs {:.1f}", capability / 10.0, kOldest / 10.0);
  const auto runs = [&](int built) { return built <= capability && built / 10 == capability / 10; };
  if (std::ranges::any_of(compiled_for, runs) || capability >= std::ranges::max(compiled_for)) return "";
  return fmt::format("its compute capability is {:.1f}, and this build has code for ARCH={} alone; build with ARCH={}",
                     capability / 10.0, fmt::join(compiled_for, ","), capability);
}

}  // namespace mezzo
