#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/util/scoped.h"

namespace mezzo {

// Whose convolution kernels run on a GPU.
enum class ConvKernels : uint8_t {
  kFastest,  // time all that can run the shape
  kCudnn,
  kMezzo,  // ours wherever they can run the shape, else cuDNN's
};

// Where FP16, BF16 and TF32 matmuls run on a GPU. FP32 has no Tensor Core path.
enum class MatmulUnit : uint8_t { kFastest, kTensorCores, kCudaCores };

struct ExecutionOptions {
  // Bit-identical runs on one machine: kernels are picked by rule, not by timing, and none uses atomics.
  bool deterministic = false;
  // Off, every op stores its own result. That path is the oracle for the fused ones.
  bool fuse = true;
  ConvKernels conv_kernels = ConvKernels::kFastest;
  // Once tensors hold `recompute_above` bytes, a normalised one of `recompute_from` elements or more is recomputed for
  // backward instead of kept, with the same results. A widening 1x1 convolution's result of that size is never stored
  // for its batch norm, which saves a rounding.
  int64_t recompute_above = int64_t{1} << 30;
  int64_t recompute_from = 24'000'000;
  MatmulUnit matmul_unit = MatmulUnit::kFastest;

  bool operator==(const ExecutionOptions&) const = default;
};

// This thread's options.
const ExecutionOptions& execution();

class [[nodiscard]] ExecutionScope {
 public:
  explicit ExecutionScope(const ExecutionOptions& options);

 private:
  Scoped<ExecutionOptions> scoped_;
};

struct KernelChoice {
  std::string problem;
  std::string kernel;
  std::string reason;
};

// What this thread has chosen for each convolution and matmul on a GPU, and why.
const std::vector<KernelChoice>& kernel_choices();
void note_kernel_choice(KernelChoice choice);

}  // namespace mezzo
