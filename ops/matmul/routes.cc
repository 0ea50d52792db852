#include "mezzo/ops/matmul/routes.h"

#include <algorithm>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

std::string_view name_of(GemmRoute route) {
  constexpr std::string_view kNames[] = {"Mezzo's matrix-vector kernel", "Mezzo's CUDA-core tiles", "cuBLASLt",
                                         "cuBLASLt, padded"};
  return kNames[static_cast<int>(route)];
}

Math math_of(DType dtype, bool tf32) {
  if (dtype == DType::kFloat32) return tf32 ? Math::kTf32 : Math::kFp32;
  return dtype == DType::kFloat16 ? Math::kFp16 : Math::kBf16;
}

std::vector<int64_t> misaligned_sizes(const Gemm& problem, DType dtype) {
  std::vector<int64_t> sizes;
  for (const int64_t size : {problem.stride_of_a(), problem.stride_of_b(), problem.columns}) {
    if (size * size_of(dtype) % 16 != 0 && std::ranges::count(sizes, size) == 0) sizes.push_back(size);
  }
  return sizes;
}

GemmRoutes routes_for(const Gpu& gpu, const Gemm& problem, DType dtype, MatmulUnit unit) {
  using enum GemmRoute;
  // Below this a launch takes longer than the arithmetic, and copies cannot pay.
  constexpr double kTinyFlops = 1 << 23;
  constexpr int64_t kSkinny = 16;
  const Math math = math_of(dtype, problem.tf32);
  const bool is_vector = problem.batch == 1 && std::min(problem.rows, problem.columns) == 1;
  const GemmRoute ours = is_vector ? kVector : kTiles;
  const bool tensor_cores = math != Math::kFp32 && gpu.has_tensor_cores(math);
  const bool aligned = math == Math::kFp32 || misaligned_sizes(problem, dtype).empty();

  if (unit == MatmulUnit::kCudaCores) return {{ours}, "CUDA cores were asked for"};
  if (unit == MatmulUnit::kTensorCores && math != Math::kFp32) {
    require(tensor_cores, "Tensor Cores were asked for, and the {} has none for {}", gpu.name, name_of(math));
    return {{aligned && !is_vector ? kLibrary : kPaddedLibrary}, "Tensor Cores were asked for"};
  }
  if (math != Math::kFp32 && !tensor_cores)
    return {{ours},
            fmt::format("this GPU has no Tensor Cores for {0}, so {0} is stored and FP32 computed", name_of(math))};
  if (is_vector) return {{kVector, kLibrary}, "a matrix times a vector is bound by memory"};

  GemmRoutes routes{{kLibrary}, tensor_cores ? "aligned for Tensor Cores" : "FP32 has no Tensor Core path"};
  const bool tiny = problem.flops() <= kTinyFlops;
  if (!aligned) {
    routes.reason = fmt::format("rows of {} are not aligned", fmt::join(misaligned_sizes(problem, dtype), " and "));
    if (!tiny) routes.worth_timing.insert(routes.worth_timing.begin(), kPaddedLibrary);
  }
  if (tiny || std::min({problem.rows, problem.columns, problem.inner}) < kSkinny) {
    routes.worth_timing.push_back(kTiles);
    routes.reason = tiny ? "it is tiny" : "it is skinny";
  }
  return routes;
}

}  // namespace mezzo
