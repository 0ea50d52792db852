#pragma once

#include <string>
#include <vector>

#include "mezzo/framework/runtime/execution.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {

// The ways to run a GEMM on a GPU.
enum class GemmRoute : uint8_t {
  kVector,         // ours, on CUDA cores, where one side is a vector
  kTiles,          // ours, on CUDA cores
  kLibrary,        // cuBLASLt
  kPaddedLibrary,  // the same on copies whose sizes are multiples of 8
};
std::string_view name_of(GemmRoute route);

struct GemmRoutes {
  std::vector<GemmRoute> worth_timing;  // the best guess first
  std::string reason;
};
// Throws InvalidInput if Tensor Cores are forced and the GPU has none for the type.
GemmRoutes routes_for(const Gpu& gpu, const Gemm& problem, DType dtype, MatmulUnit unit);

Math math_of(DType dtype, bool tf32);
// The lengths of stored rows that keep Tensor Cores from reading 16 bytes at a time.
std::vector<int64_t> misaligned_sizes(const Gemm& problem, DType dtype);

// Each computes as gemm() does.
void multiply_vector(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                     const Tensor& bias = {});
void multiply_tiles(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                    const Tensor& bias = {});
// Returns whether it used Tensor Cores. Sums in FP16 are for the benchmark that shows their error.
bool multiply_with_library(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                           const Tensor& bias = {}, bool sums_in_fp16 = false);
// out = a * b + bias + addend, by cuBLASLt. The addend may be `out`.
void multiply_and_add(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& bias,
                      const Tensor& addend, const Tensor& out);
bool multiply_by(Cuda, GemmRoute route, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                 const Tensor& bias = {});

}  // namespace mezzo
