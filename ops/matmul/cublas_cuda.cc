#include <cublasLt.h>

#include <bit>
#include <map>
#include <tuple>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/fp8/kernels.h"
#include "mezzo/ops/matmul/routes.h"
#include "mezzo/ops/matmul/timing_cuda.h"

namespace mezzo {
namespace {

const SharedLibrary& library() {
  static const SharedLibrary cublas("libcublasLt.so.13", "cuBLAS 13");
  return cublas;
}

void check(cublasStatus_t status, const char* function) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  require<OutOfMemory>(status != CUBLAS_STATUS_ALLOC_FAILED, "out of GPU memory in {}", function);
  fail<MachineError>("{} failed: {}", function, MEZZO_IMPORT(library(), cublasLtGetStatusString)(status));
}

#define CUBLAS(function, ...) check(MEZZO_IMPORT(library(), function)(__VA_ARGS__), #function)

template <class Handle>
using Held = std::unique_ptr<std::remove_pointer_t<Handle>, cublasStatus_t (*)(Handle)>;

template <class Handle, class... Params, class... Args>
Held<Handle> create(cublasStatus_t (*make)(Handle*, Params...), cublasStatus_t (*destroy)(Handle), Args... args) {
  Handle handle = nullptr;
  check(make(&handle, args...), "creating a cuBLAS object");
  return {handle, destroy};
}

#define CUBLAS_CREATE(kind, ...) \
  create(MEZZO_IMPORT(library(), kind##Create), MEZZO_IMPORT(library(), kind##Destroy) __VA_OPT__(, ) __VA_ARGS__)

// Threads share it. It is never destroyed, because that waits for the whole GPU.
cublasLtHandle_t handle() {
  static std::map<int, cublasLtHandle_t>& shared = *new std::map<int, cublasLtHandle_t>;
  auto& known = thread_context().kept<std::map<int, cublasLtHandle_t>>();
  cublasLtHandle_t& own = known[cuda_context().index];
  if (own != nullptr) return own;
  const auto lock = recording_lock();
  cublasLtHandle_t& made = shared[cuda_context().index];
  if (made == nullptr) CUBLAS(cublasLtCreate, &made);
  return own = made;
}

struct Operand {
  explicit Operand(const Tensor& tensor)
      : values(tensor),
        type(tensor.dtype() == DType::kFloat32   ? CUDA_R_32F
             : tensor.dtype() == DType::kFloat16 ? CUDA_R_16F
                                                 : CUDA_R_16BF) {}
  explicit Operand(const Fp8Rows& rows)
      : values(rows.bytes),
        type(rows.format.is_e4m3() ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2),
        factor(rows.inverse_scale),
        pitch(rows.bytes.size(1)) {}

  Tensor values;
  cudaDataType type;
  // For FP8.
  Tensor factor;
  int64_t pitch = 0;
};

Held<cublasLtMatrixLayout_t> layout(cudaDataType type, int64_t rows, int64_t columns, bool transposed, int64_t batch,
                                    int64_t pitch = 0) {
  if (transposed) std::swap(rows, columns);
  auto made = CUBLAS_CREATE(cublasLtMatrixLayout, type, columns, rows, std::max(columns, pitch));
  if (batch == 1) return made;
  require(batch < int64_t{1} << 31, "matmul: a batch of {} matrices is too large", batch);
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    CUBLAS(cublasLtMatrixLayoutSetAttribute, made.get(), attribute, &value, sizeof value);
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<int32_t>(batch));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, rows * columns);
  return made;
}

// cuBLAS is column-major, so it is given the transposed GEMM: b first, then a.
class Plan {
 public:
  Plan(const Gemm& problem, const Operand& a, const Operand& b, const Tensor& out, const Tensor& bias,
       bool sums_in_fp16)
      : sums_in_fp16_(sums_in_fp16),
        operation_(CUBLAS_CREATE(cublasLtMatmulDesc,
                                 sums_in_fp16   ? CUBLAS_COMPUTE_16F
                                 : problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                : CUBLAS_COMPUTE_32F,
                                 sums_in_fp16 ? CUDA_R_16F : CUDA_R_32F)),
        a_(layout(a.type, problem.rows, problem.inner, problem.transpose_a, problem.batch, a.pitch)),
        b_(layout(b.type, problem.inner, problem.columns, problem.transpose_b, problem.batch)),
        out_(layout(Operand(out).type, problem.rows, problem.columns, false, problem.batch)) {
    for (const auto& [attribute, transposed] : {std::pair{CUBLASLT_MATMUL_DESC_TRANSA, problem.transpose_b},
                                                {CUBLASLT_MATMUL_DESC_TRANSB, problem.transpose_a}}) {
      const cublasOperation_t value = transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      CUBLAS(cublasLtMatmulDescSetAttribute, operation_.get(), attribute, &value, sizeof value);
    }
    if (bias.defined()) {
      const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
      CUBLAS(cublasLtMatmulDescSetAttribute, operation_.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue,
             sizeof epilogue);
    }
    if (a.factor.defined() && problem.inner <= kLongestQuickSum) {
      const int8_t quick = 1;
      CUBLAS(cublasLtMatmulDescSetAttribute, operation_.get(), CUBLASLT_MATMUL_DESC_FAST_ACCUM, &quick, sizeof quick);
    }
    point_at(a, b, bias);
    const auto preference = CUBLAS_CREATE(cublasLtMatmulPreference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      CUBLAS(cublasLtMatmulPreferenceSetAttribute, preference.get(), attribute, &value, sizeof value);
    };
    // The other schemes add up the pieces of a split GEMM in the output's type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto operand :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(operand, uint32_t{16});
    }
    const auto add_suggestions = [&](int most, uint64_t workspace_bytes) {
      prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes);
      std::vector<cublasLtMatmulHeuristicResult_t> suggestions(most);
      int found = 0;
      CUBLAS(cublasLtMatmulAlgoGetHeuristic, handle(), operation_.get(), b_.get(), a_.get(), out_.get(), out_.get(),
             preference.get(), most, suggestions.data(), &found);
      kernels_.insert(kernels_.end(), suggestions.begin(), suggestions.begin() + found);
    };
    // cuBLAS's first guess is not always its best, which matters for a large GEMM.
    constexpr double kLargeFlops = 4e9;
    const bool is_large = problem.flops() >= kLargeFlops;
    add_suggestions(is_large ? 8 : 1, 32 << 20);
    // Given a workspace, most kernels clear a counter in it first, which takes two microseconds.
    if (is_large) add_suggestions(8, 0);
    require<MachineError>(!kernels_.empty(), "cuBLAS has no kernel for a product of {}x{}x{}", problem.rows,
                          problem.inner, problem.columns);
  }

  void keep_fastest(const std::string& problem, double flops, const Tensor& a, const Tensor& b, const Tensor& out,
                    const Tensor& addend) {
    std::vector<GemmWay> ways;
    size_t written = 0;
    for (const auto& kernel : kernels_) {
      uint32_t tile = 0;
      CUBLAS(cublasLtMatmulAlgoConfigGetAttribute, &kernel.algo, CUBLASLT_ALGO_CONFIG_TILE_ID, &tile, sizeof tile,
             &written);
      const bool is_large = tile == CUBLASLT_MATMUL_TILE_128x256 || tile == CUBLASLT_MATMUL_TILE_256x128;
      ways.push_back({[&] { run_with(kernel, a, b, out, addend); }, is_large ? Tiles::kLarge : Tiles::kSmall});
    }
    kernels_ = {kernels_[fastest_of(problem, flops, ways)]};
    cublasLtNumericalImplFlags_t flags = 0;
    CUBLAS(cublasLtMatmulAlgoCapGetAttribute, &kernels_[0].algo, CUBLASLT_ALGO_CAP_NUMERICAL_IMPL_FLAGS, &flags,
           sizeof flags, &written);
    on_tensor_cores_ = (flags & CUBLASLT_NUMERICAL_IMPL_FLAGS_TENSOR_OP_MASK) != 0;
  }

  bool run(const Operand& a, const Operand& b, const Tensor& out, const Tensor& bias, const Tensor& addend) const {
    point_at(a, b, bias);
    run_with(kernels_[0], a.values, b.values, out, addend);
    return on_tensor_cores_;
  }

 private:
  void point_at(const Operand& a, const Operand& b, const Tensor& bias) const {
    for (const auto& [attribute, tensor] : {std::pair{CUBLASLT_MATMUL_DESC_BIAS_POINTER, &bias},
                                            {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, &b.factor},
                                            {CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, &a.factor}}) {
      if (!tensor->defined()) continue;
      const void* address = tensor->data();
      CUBLAS(cublasLtMatmulDescSetAttribute, operation_.get(), attribute, static_cast<const void*>(&address),
             sizeof address);
    }
  }

  void run_with(const cublasLtMatmulHeuristicResult_t& kernel, const Tensor& a, const Tensor& b, const Tensor& out,
                const Tensor& addend) const {
    const Workspace workspace(out.device(), static_cast<int64_t>(kernel.workspaceSize));
    const uint32_t one = sums_in_fp16_ ? 0x3C00 : std::bit_cast<uint32_t>(1.0F);
    const uint32_t zero = 0;
    CUBLAS(cublasLtMatmul, handle(), operation_.get(), &one, b.data(), b_.get(), a.data(), a_.get(),
           addend.defined() ? &one : &zero, (addend.defined() ? addend : out).data(), out_.get(), out.data(),
           out_.get(), &kernel.algo, workspace.data(), kernel.workspaceSize, cuda_context().stream);
  }

  bool sums_in_fp16_;
  bool on_tensor_cores_ = false;
  Held<cublasLtMatmulDesc_t> operation_;
  Held<cublasLtMatrixLayout_t> a_;
  Held<cublasLtMatrixLayout_t> b_;
  Held<cublasLtMatrixLayout_t> out_;
  std::vector<cublasLtMatmulHeuristicResult_t> kernels_;
};

bool run_plan(const Gemm& problem, const Operand& a, const Operand& b, const Tensor& out, const Tensor& bias,
              bool sums_in_fp16, const Tensor& addend = {}) {
  if (cuda_context().is_planned) {
    plan_library_call("cuBLASLt", {a.values, b.values, out, bias, addend});
    return out.dtype() != DType::kFloat32 || problem.tf32;
  }
  const std::tuple key(cuda_context().index, static_cast<int>(out.dtype()), static_cast<int>(a.type),
                       static_cast<int>(b.type), problem.rows, problem.columns, problem.inner, problem.transpose_a,
                       problem.transpose_b, problem.tf32, problem.batch, bias.defined(), addend.defined(), sums_in_fp16,
                       execution().deterministic, a.pitch > problem.inner);
  auto& plans = thread_context().kept<std::map<std::remove_const_t<decltype(key)>, Plan>>();
  auto found = plans.find(key);
  if (found == plans.end()) {
    Plan plan(problem, a, b, out, bias, sums_in_fp16);
    // Each trial would add to an addend that is also the result.
    const bool is_in_place = addend.defined() && addend.impl().storage == out.impl().storage;
    plan.keep_fastest(fmt::format("cuBLASLt {} {}", MEZZO_IMPORT(library(), cublasLtGetVersion)(), key),
                      problem.flops(), a.values, b.values, is_in_place ? empty_like(out) : out, addend);
    found = plans.emplace(key, std::move(plan)).first;
  }
  return found->second.run(a, b, out, bias, addend);
}

}  // namespace

bool multiply_with_library(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out,
                           const Tensor& bias, bool sums_in_fp16) {
  return run_plan(problem, Operand(a), Operand(b), out, bias, sums_in_fp16);
}

void multiply_and_add(Cuda, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& bias,
                      const Tensor& addend, const Tensor& out) {
  for (const Tensor& operand : {a, b, bias, addend}) {
    if (operand.defined()) materialize(operand);  // nothing pending may run inside a timing
  }
  const bool tensor_cores = run_plan(problem, Operand(a), Operand(b), out, bias, false, addend);
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note({problem.flops(), math_of(a.dtype(), false), tensor_cores, "cuBLASLt, with an addend"});
}

void multiply_fp8(Cuda, const Fp8Operands& operands, const Tensor& out, const Tensor& bias, const Tensor& addend) {
  require_precision(cuda_context().gpu, Precision::kFp8);
  const Gemm problem = problem_of(operands);
  const bool tensor_cores = run_plan(problem, Operand(operands.a), Operand(operands.b), out, bias, false, addend);
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note({problem.flops(), Math::kFp8, tensor_cores, "cuBLASLt: FP8 was asked for"});
}

}  // namespace mezzo
