// Chooses how each GEMM runs on a GPU.

#include <map>
#include <tuple>

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/shape/padding.h"

namespace mezzo {
namespace {

bool multiply_padded(const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias) {
  const OpInterior interior;
  Gemm padded = problem;
  for (int64_t* size : {&padded.rows, &padded.columns, &padded.inner}) *size = round_up(*size, kTensorCoreMultiple);
  const auto pad = [&](const Tensor& x, int64_t stride, int64_t padded_stride, int64_t padded_size) {
    const Tensor matrices = x.alias({problem.batch, x.numel() / problem.batch / stride, stride});
    return resize_matrices(matrices, padded_size / padded_stride, padded_stride, x.dtype());
  };
  const bool fits = padded.rows == problem.rows && padded.columns == problem.columns;
  const Tensor product =
      fits ? out : Tensor::empty({problem.batch, padded.rows, padded.columns}, out.dtype(), out.device());
  const bool tensor_cores = multiply_with_library(
      Cuda{}, padded, pad(a, problem.stride_of_a(), padded.stride_of_a(), padded.rows * padded.inner),
      pad(b, problem.stride_of_b(), padded.stride_of_b(), padded.inner * padded.columns), product,
      bias.defined() ? resize(bias, {padded.columns}, bias.dtype()) : bias);
  if (fits) return tensor_cores;
  copy_strided({problem.batch, problem.rows, problem.columns}, product,
               {{padded.rows * padded.columns, padded.columns, 1}}, out,
               {{problem.rows * problem.columns, problem.columns, 1}});
  return tensor_cores;
}

struct Choice {
  GemmRoute route;
  std::string reason;
};

Choice choose(const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias) {
  const auto [routes, reason] = routes_for(cuda_context().gpu, problem, a.dtype(), execution().matmul_unit);
  if (routes.size() == 1 || !may_time_kernels()) return {routes.front(), reason};
  std::multimap<double, GemmRoute> by_time;
  for (const GemmRoute route : routes)
    by_time.emplace(time_in_microseconds([&] { multiply_by(Cuda{}, route, problem, a, b, out, bias); }), route);
  const auto winner = by_time.begin();
  const auto rival = std::next(winner);
  return {winner->second, fmt::format("{}; {:.1f} us, and {} took {:.1f} us", reason, winner->first,
                                      name_of(rival->second), rival->first)};
}

std::string describe(const Gemm& problem, DType dtype) {
  return fmt::format("matmul {} {}{}x{}x{}{}{}", name_of(math_of(dtype, problem.tf32)),
                     problem.batch > 1 ? fmt::format("{} of ", problem.batch) : "", problem.rows, problem.inner,
                     problem.columns, problem.transpose_a ? ", a transposed" : "",
                     problem.transpose_b ? ", b transposed" : "");
}

}  // namespace

bool multiply_by(Cuda cuda, GemmRoute route, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                 const Tensor& bias) {
  if (route == GemmRoute::kLibrary) return multiply_with_library(cuda, problem, a, b, out, bias);
  if (route == GemmRoute::kPaddedLibrary) return multiply_padded(problem, a, b, out, bias);
  route == GemmRoute::kVector ? multiply_vector(cuda, problem, a, b, out, bias)
                              : multiply_tiles(cuda, problem, a, b, out, bias);
  return false;
}

void gemm(Cuda cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias) {
  const std::tuple key(cuda_context().index, a.dtype(), problem.rows, problem.columns, problem.inner, problem.batch,
                       problem.transpose_a, problem.transpose_b, problem.tf32, execution().deterministic,
                       execution().matmul_unit);
  auto& chosen = thread_context().kept<std::map<std::remove_const_t<decltype(key)>, Choice>>();
  materialize(a);  // a recipe must not run inside a timing
  materialize(b);
  if (bias.defined()) materialize(bias);
  auto found = chosen.find(key);
  if (found == chosen.end()) {
    found = chosen.emplace(key, choose(problem, a, b, out, bias)).first;
    note_kernel_choice({describe(problem, a.dtype()), std::string(name_of(found->second.route)), found->second.reason});
  }
  const auto& [route, reason] = found->second;
  const bool tensor_cores = multiply_by(cuda, route, problem, a, b, out, bias);
  if (thread_context().watcher == nullptr) return;
  const Math math = math_of(a.dtype(), problem.tf32);
  const bool could_gain = math != Math::kFp32 && route != GemmRoute::kVector;
  thread_context().watcher->note(
      {problem.flops(), math, tensor_cores, fmt::format("{}: {}", name_of(route), reason),
       could_gain ? fmt::format("{}", fmt::join(misaligned_sizes(problem, a.dtype()), " and ")) : ""});
}

}  // namespace mezzo
