#include "mezzo/ops/matmul/task.h"

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
bool can_add_to(const Gemm& problem, const Tensor& addend, DType dtype) {
  // Smaller GEMMs may take another route than cuBLAS.
  constexpr int64_t kLeastSide = 64;
  return addend.device().is_cuda() && is_half(dtype) && addend.dtype() == dtype &&
         execution().matmul_unit != MatmulUnit::kCudaCores && misaligned_sizes(problem, dtype).empty() &&
         std::min({problem.rows, problem.columns, problem.inner}) >= kLeastSide;
}

Tensor GemmTask::compute() const {
  if (!addend.defined()) return run_gemm(problem, a, b, shape, bias);
  Tensor out = empty_like(addend);
  const WorkScope scope(out.device());
  if_cuda(out.device(), [&](auto cuda) { multiply_and_add(cuda, problem, a, b, addend, out); });
  return out;
}

}  // namespace mezzo
