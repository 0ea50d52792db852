#pragma once

#include "mezzo/framework/amp/fp8.h"
#include "mezzo/framework/amp/layer_sites.h"

namespace mezzo {

inline constexpr std::array kFp8Ops = {Op::kLinear, Op::kMatmul};

constexpr std::string_view name_of(Fp8Tensor tensor) {
  return tensor == Fp8Tensor::kInput ? "input" : tensor == Fp8Tensor::kWeight ? "weight" : "gradient";
}

// An Fp8Scale and an Fp8Amax, on the device, for each tensor of each site that a model could have.
struct Fp8Scales {
  static constexpr int64_t kPerLayer = std::ssize(kFp8Ops) * kFp8TensorsPerSite;

  Fp8Scales(int64_t layers, Device device);

  static int64_t first_of(int64_t layer, Op op) {
    return layer * kPerLayer + (op == kFp8Ops[0] ? 0 : kFp8TensorsPerSite);
  }
  // It waits for the device.
  std::vector<Fp8Scale> read() const;

  Tensor scales;
  Tensor amaxes;
  bool in_use = false;  // until then a step has nothing to do for them
};

// A GEMM that runs in FP8.
struct Fp8Site {
  const Site* site = nullptr;
  // Null where no step's decision will follow. Each cast then measures its tensor.
  std::shared_ptr<Fp8Scales> scales;
  int64_t first = 0;
};

// Sees each tensor that a site casts, in both passes.
class Fp8Watcher {
 public:
  virtual ~Fp8Watcher() = default;
  virtual void on_cast(const Site& site, Fp8Tensor which, const Tensor& tensor, const Tensor& inverse_scale) = 0;
};

// For the op that last asked for its types: nothing if it runs in 16 bits or more. With a `drawback` only an
// override chooses FP8, and with an `obstacle` nothing does.
std::optional<Fp8Site> choose_fp8(Op op, std::string_view drawback, std::string_view obstacle);

inline constexpr std::string_view kWasPromoted = "it was promoted";

// Says in the site, and among kernel_choices(), how an op in FP8 mode runs. An empty reason stands for FP8.
void note_fp8_choice(Site* site, std::string_view why_not);

}  // namespace mezzo
