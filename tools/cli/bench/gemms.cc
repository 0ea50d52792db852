#include <cmath>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/tools/cli/bench/table.h"

namespace mezzo {
namespace {

struct Path {
  std::string name;
  Precision precision;
  MatmulUnit unit;
  Math tensor_math = Math::kFp32;  // FP32 for CUDA cores
};

std::vector<Path> paths_on(const Bench& bench) {
  using enum MatmulUnit;
  if (!bench.device.is_cuda()) return {{"fp32", Precision::kFp32, kFastest}, {"fp16", Precision::kFp16, kFastest}};
  std::vector<Path> paths = {{"fp32", Precision::kFp32, kFastest},
                             {"fp32 own tiles", Precision::kFp32, kCudaCores},
                             {"fp16 CUDA cores", Precision::kFp16, kCudaCores},
                             {"tf32 Tensor Cores", Precision::kTf32, kTensorCores, Math::kTf32},
                             {"fp16 Tensor Cores", Precision::kFp16, kTensorCores, Math::kFp16},
                             {"bf16 Tensor Cores", Precision::kBf16, kTensorCores, Math::kBf16},
                             {"fp8 with its casts", Precision::kFp8, kTensorCores, Math::kFp8}};
  std::erase_if(paths, [&](const Path& path) {
    return path.unit == kTensorCores && !bench.gpu.has_tensor_cores(path.tensor_math);
  });
  return paths;
}

double tflops_of(int64_t size, double microseconds) { return 2e-6 * std::pow(size, 3) / microseconds; }

void sweep(Bench& bench, const Path& path, int64_t largest) {
  const ExecutionScope execution({.matmul_unit = path.unit});
  const PrecisionScope precision(PrecisionPolicy{.mode = path.precision, .every_op = true});
  const double peak = bench.gpu.peak_tflops(
      path.tensor_math, path.tensor_math == Math::kFp32 ? Unit::kCudaCores : Unit::kTensorCoresFp32Sums);
  for (int64_t size = 16; size <= largest; size *= 2) {
    const Tensor a = bench.random({size, size}, storage_type(path.precision));
    const Tensor b = bench.random(a.shape(), a.dtype());
    const double time = bench.microseconds([&] { matmul(a, b); });
    bench.row("gemm", {{"path", path.name},
                       {"size", size},
                       {"us", time},
                       {"tflops", tflops_of(size, time)},
                       {"percent_of_peak", 100 * tflops_of(size, time) / peak}});
  }
}

template <class Backend>
void compare_alignments(Backend cuda, Bench& bench, int64_t aligned) {
  for (const int64_t size : {aligned, aligned - 4, aligned - 1}) {
    const Tensor a = bench.random({size, size}, DType::kFloat16);
    const Tensor b = bench.random(a.shape(), a.dtype());
    const Tensor out = empty_like(a);
    const double as_it_is = bench.microseconds([&] { multiply_with_library(cuda, {size, size, size}, a, b, out); });
    const double chosen = bench.microseconds([&] { matmul(a, b); });
    bench.row("alignment",
              {{"size", size}, {"unpadded_tflops", tflops_of(size, as_it_is)}, {"tflops", tflops_of(size, chosen)}});
  }
}

// The error is the relative L2 distance from the product in FP32.
template <class Backend>
void compare_accumulators(Backend cuda, Bench& bench, int64_t size) {
  const Tensor a = bench.random({size, size}, DType::kFloat16);
  const Tensor b = bench.random(a.shape(), a.dtype());
  const Tensor out = empty_like(a);
  const Tensor exact = matmul(a.to(DType::kFloat32), b.to(DType::kFloat32));
  for (const bool in_fp16 : {false, true}) {
    const double time =
        bench.microseconds([&] { multiply_with_library(cuda, {size, size, size}, a, b, out, {}, in_fp16); });
    const double error = std::sqrt(mse_loss(out, exact).item() / mean(exact * exact).item());
    bench.row(
        "accumulation",
        {{"sums", in_fp16 ? "fp16" : "fp32"}, {"size", size}, {"tflops", tflops_of(size, time)}, {"error", error}});
  }
}

}  // namespace

void bench_gemm_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  const int64_t largest = request.max_size > 0 ? request.max_size : bench.device.is_cuda() ? 8192 : 512;
  for (const Path& path : paths_on(bench)) sweep(bench, path, largest);
  if_cuda(bench.device, [&](auto cuda) {
    const int64_t size = std::min<int64_t>(largest / 8 * 8, 4096);
    compare_alignments(cuda, bench, size);
    compare_accumulators(cuda, bench, size);
  });
}

void bench_gemv_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  const int64_t largest = request.max_size > 0 ? request.max_size : bench.device.is_cuda() ? 16'384 : 1024;
  const double copy = bench.copy_gb_s();
  for (const bool transposed : {false, true}) {
    for (int64_t size = 16; size <= largest; size *= 2) {
      const Tensor matrix = bench.random({size, size}, DType::kFloat16);
      const Tensor vector = bench.random({size}, DType::kFloat16);
      const Tensor out = empty_like(vector);
      const Gemm problem{1, size, size, false, !transposed};
      const auto rate = [&](const std::function<void()>& work) {
        return static_cast<double>(matrix.bytes()) / bench.microseconds(work) / 1e3;
      };
      const double chosen = rate([&] { run_gemm(problem, vector, matrix, {size}); });
      Record cells = {{"product", transposed ? "vector x matrix" : "matrix x vector"},
                      {"size", size},
                      {"gb_s", chosen},
                      {"percent_of_copy", 100 * chosen / copy}};
      if_cuda(bench.device, [&](auto cuda) {
        cells.emplace_back("own_gb_s", rate([&] { multiply_vector(cuda, problem, vector, matrix, out); }));
        cells.emplace_back("cublas_gb_s", rate([&] { multiply_with_library(cuda, problem, vector, matrix, out); }));
      });
      bench.row("gemv", cells);
    }
  }
  bench.row("copy", {{"gb_s", copy}});
}

}  // namespace mezzo
