#include <algorithm>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/matmul/panel.h"

namespace mezzo {
namespace {

constexpr int64_t kRowsPerTask = 96;
constexpr int64_t kMostPanelsPerTask = 8;

// Of the right operands. Panels are numbered through one matrix after another.
class Panels {
 public:
  Panels(const Gemm& problem, const Tensor& b)
      : each(ceil_div(problem.columns, Panel::kMostColumns)),
        problem_(problem),
        b_(b),
        rows_(evenly_spaced(problem.transpose_b ? 0 : problem.inner, problem.columns)) {}

  Panel pack(int64_t index) const {
    const int64_t start = index / each * problem_.inner * problem_.columns;
    const int64_t column = index % each * Panel::kMostColumns;
    const int64_t width = std::min(Panel::kMostColumns, problem_.columns - column);
    return problem_.transpose_b ? Panel::of_columns(b_, start + column * problem_.inner, problem_.inner, width)
                                : Panel::of_rows(b_, start + column, rows_, width);
  }

  const int64_t each;

 private:
  const Gemm& problem_;
  Elements b_;
  std::vector<int64_t> rows_;
};

// Some rows of one left operand, as floats.
struct LeftRows {
  LeftRows(const Gemm& problem, const Elements& a, int64_t matrix, int64_t first, int64_t count)
      : values(count * problem.inner),
        rows(evenly_spaced(count, problem.transpose_a ? 1 : problem.inner)),
        inner(evenly_spaced(problem.inner, problem.transpose_a ? count : 1)) {
    const int64_t start = matrix * problem.rows * problem.inner;
    if (!problem.transpose_a) a.read(start + first * problem.inner, values);
    for (int64_t k = 0; problem.transpose_a && k < problem.inner; ++k)
      a.read(start + k * problem.rows + first, std::span(values).subspan(k * count, count));
  }

  std::vector<float> values;
  std::vector<int64_t> rows;
  std::vector<int64_t> inner;
};

}  // namespace

void gemm(Cpu, const Gemm& problem, const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias) {
  if (thread_context().watcher != nullptr) thread_context().watcher->note({problem.flops()});
  const Elements left(a);
  const Elements result(out);
  const Elements shifts(bias);
  const Panels panels(problem, b);
  const int64_t down = ceil_div(problem.rows, kRowsPerTask);
  // A panel that only one task reads is packed there, and never leaves the cache.
  std::vector<Panel> shared(down > 1 ? problem.batch * panels.each : 0);
  parallel_for(std::ssize(shared), 1, [&](int64_t index, int64_t) { shared[index] = panels.pack(index); });
  const int64_t across =
      ceil_div(panels.each, std::min(kMostPanelsPerTask, ceil_div(problem.rows * kMostPanelsPerTask, kRowsPerTask)));
  const int64_t panels_per_task = ceil_div(panels.each, across);
  parallel_for(problem.batch * across * down, 1, [&](int64_t task, int64_t) {
    const int64_t matrix = task / down / across;
    const int64_t first_panel = task / down % across * panels_per_task;
    const int64_t first_column = first_panel * Panel::kMostColumns;
    const int64_t first_row = task % down * kRowsPerTask;
    const int64_t height = std::min(kRowsPerTask, problem.rows - first_row);
    const int64_t width = std::min(panels_per_task * Panel::kMostColumns, problem.columns - first_column);
    const LeftRows block(problem, left, matrix, first_row, height);
    const std::vector<int64_t> rows = evenly_spaced(height, width);
    std::vector<float> values(height * width);
    for (int64_t row = 0; shifts && row < height; ++row)
      shifts.read(first_column, std::span(values).subspan(rows[row], width));
    const GatheredMatrix gathered{block.values.data(), block.rows, block.inner};
    for (int64_t column = 0, index = matrix * panels.each + first_panel; column < width;
         column += Panel::kMostColumns, ++index) {
      const ScatteredRows to{&values[column], rows};
      shared.empty() ? mma_sync(gathered, panels.pack(index), to) : mma_sync(gathered, shared[index], to);
    }
    for (int64_t row = 0; row < height; ++row) {
      result.write((matrix * problem.rows + first_row + row) * problem.columns + first_column,
                   std::span(values).subspan(rows[row], width));
    }
  });
}

}  // namespace mezzo
