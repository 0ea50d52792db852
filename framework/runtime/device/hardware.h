#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "mezzo/framework/runtime/device/device.h"

namespace mezzo {

enum class Math : uint8_t { kFp64, kFp32, kTf32, kFp16, kBf16, kFp8, kInt8, kInt4, kInt1 };
inline constexpr std::array<std::string_view, 9> kMathNames = {"fp64", "fp32", "tf32", "fp16", "bf16",
                                                               "fp8",  "int8", "int4", "int1"};
constexpr std::string_view name_of(Math math) { return kMathNames[static_cast<size_t>(math)]; }

enum class Unit : uint8_t {
  kCudaCores,
  kTensorCores,
  kTensorCoresFp32Sums,  // what training gets; GeForce cards and the A10G halve it
  kSparseTensorCores,    // 2:4
};

// A GPU's figures, and what follows from them.
struct Gpu {
  std::string name;
  int capability = 0;  // 90 for compute capability 9.0
  int sm_count = 0;
  double clock_ghz = 0;
  int bus_bits = 0;
  double memory_clock_ghz = 0;  // data moves twice a clock
  double memory_gib = 0;
  // Some cards are rated for a lower clock under Tensor Core load; 0 if this one is not.
  double tensor_clock_ghz = 0;

  // "Hopper"; empty if Mezzo has no rates for this compute capability.
  std::string_view architecture() const;
  // Per SM and clock. 0 for what the GPU cannot do, and for an unknown architecture.
  int multiply_adds(Math math, Unit unit) const;
  double clock_of(Unit unit) const {
    return unit != Unit::kCudaCores && tensor_clock_ghz > 0 ? tensor_clock_ghz : clock_ghz;
  }
  double peak_tflops(Math math, Unit unit) const {
    return sm_count * clock_of(unit) * multiply_adds(math, unit) * 2 / 1e3;
  }
  double bandwidth_gb_s() const { return bus_bits / 8.0 * memory_clock_ghz * 2; }
  // A kernel that does fewer operations for each byte is bound by memory.
  double ridge_flop_per_byte(Math math, Unit unit) const { return peak_tflops(math, unit) * 1e3 / bandwidth_gb_s(); }
  // An unknown architecture is newer than the table, and is taken to have them.
  bool has_tensor_cores(Math math) const {
    return architecture().empty() || multiply_adds(math, Unit::kTensorCores) > 0;
  }
};

// As the driver describes it. Throws InvalidInput for the CPU.
Gpu describe_gpu(Device device);

struct KnownGpu {
  std::string_view key;  // "a100-80gb"
  Gpu gpu;
};
std::span<const KnownGpu> known_gpus();
// By its key, in any case and punctuation. Throws InvalidInput with the list.
Gpu find_gpu(std::string_view name);

// Fills in the Tensor Core clock of a known card, which the driver does not report.
Gpu with_rated_clock(Gpu gpu);
// Why a build for those compute capabilities cannot run on this one; empty if it can.
std::string why_not_supported(int capability, std::span<const int> compiled_for);

}  // namespace mezzo
