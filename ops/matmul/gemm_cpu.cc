#include <Eigen/Core>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/gemm.h"

namespace mezzo {
namespace {

auto as_matrix(FloatMatrix matrix, int64_t rows, int64_t columns) {
  using RowMajor = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  return Eigen::Map<RowMajor, 0, Eigen::OuterStride<>>(matrix.data, rows, columns,
                                                       Eigen::OuterStride<>(matrix.row_stride));
}

}  // namespace

void add_product(const Gemm& problem, FloatMatrix a, FloatMatrix b, FloatMatrix out) {
  const auto& [rows, columns, inner, transpose_a, transpose_b, tf32, batch] = problem;
  auto result = as_matrix(out, rows, columns);
  if (transpose_a) {
    result.noalias() += as_matrix(a, inner, rows).transpose() * as_matrix(b, inner, columns);
  } else if (transpose_b) {
    result.noalias() += as_matrix(a, rows, inner) * as_matrix(b, columns, inner).transpose();
  } else {
    result.noalias() += as_matrix(a, rows, inner) * as_matrix(b, inner, columns);
  }
}

void gemm(Cpu, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias) {
  constexpr int64_t kRowsPerTask = 64;
  const Tensor wide_a = converted(a, DType::kFloat32);
  const Tensor wide_b = converted(b, DType::kFloat32);
  const FloatMatrix left{wide_a.data<float>(), problem.stride_of_a()};
  const FloatMatrix right{wide_b.data<float>(), problem.stride_of_b()};
  const Elements result(out);
  const Elements shifts(bias);
  const int64_t tasks_each = ceil_div(problem.rows, kRowsPerTask);
  if (thread_context().watcher != nullptr) thread_context().watcher->note({problem.flops()});
  parallel_for(problem.batch * tasks_each, 1, [&](int64_t task, int64_t) {
    const int64_t matrix = task / tasks_each;
    const int64_t begin = task % tasks_each * kRowsPerTask;
    Gemm part = problem;
    part.rows = std::min(kRowsPerTask, problem.rows - begin);
    std::vector<float> values(part.rows * part.columns);
    for (int64_t row = 0; shifts && row < part.rows; ++row)
      shifts.read(0, std::span(values).subspan(row * part.columns, part.columns));
    const int64_t first =
        matrix * problem.rows * problem.inner + (problem.transpose_a ? begin : begin * left.row_stride);
    add_product(part, {left.data + first, left.row_stride},
                {right.data + matrix * problem.inner * problem.columns, right.row_stride},
                {values.data(), part.columns});
    result.write((matrix * problem.rows + begin) * part.columns, values);
  });
}

}  // namespace mezzo
