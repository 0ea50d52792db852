#include <algorithm>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/matmul/panel.h"

namespace mezzo {
namespace {

constexpr int64_t kRowsPerTask = 96;
constexpr int64_t kPanelsPerTask = 8;

// Those of each matrix, one matrix after another.
std::vector<Panel> panels_of(const Gemm& problem, const Elements& b) {
  const int64_t each = ceil_div(problem.columns, Panel::kMostColumns);
  const std::vector<int64_t> rows = evenly_spaced(problem.inner, problem.columns);
  std::vector<Panel> panels(problem.batch * each);
  parallel_for(std::ssize(panels), 1, [&](int64_t index, int64_t) {
    const int64_t start = index / each * problem.inner * problem.columns;
    const int64_t column = index % each * Panel::kMostColumns;
    const int64_t width = std::min(Panel::kMostColumns, problem.columns - column);
    panels[index] = problem.transpose_b ? Panel::of_columns(b, start + column * problem.inner, problem.inner, width)
                                        : Panel::of_rows(b, start + column, rows, width);
  });
  return panels;
}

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
  const std::vector<Panel> panels = panels_of(problem, Elements(b));
  const int64_t panels_each = ceil_div(problem.columns, Panel::kMostColumns);
  const int64_t across = ceil_div(panels_each, kPanelsPerTask);
  const int64_t down = ceil_div(problem.rows, kRowsPerTask);
  parallel_for(problem.batch * across * down, 1, [&](int64_t task, int64_t) {
    const int64_t matrix = task / down / across;
    const int64_t first_panel = task / down % across * kPanelsPerTask;
    const int64_t first_column = first_panel * Panel::kMostColumns;
    const int64_t first_row = task % down * kRowsPerTask;
    const int64_t height = std::min(kRowsPerTask, problem.rows - first_row);
    const int64_t width = std::min(kPanelsPerTask * Panel::kMostColumns, problem.columns - first_column);
    const LeftRows block(problem, left, matrix, first_row, height);
    const std::vector<int64_t> rows = evenly_spaced(height, width);
    std::vector<float> values(height * width);
    for (int64_t row = 0; shifts && row < height; ++row)
      shifts.read(first_column, std::span(values).subspan(rows[row], width));
    const Panel* panel = &panels[matrix * panels_each + first_panel];
    for (int64_t column = 0; column < width; column += Panel::kMostColumns)
      mma_sync({block.values.data(), block.rows, block.inner}, *panel++, {&values[column], rows});
    for (int64_t row = 0; row < height; ++row) {
      result.write((matrix * problem.rows + first_row + row) * problem.columns + first_column,
                   std::span(values).subspan(rows[row], width));
    }
  });
}

}  // namespace mezzo
