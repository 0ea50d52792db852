// The CPU's products are cut into bands, panels and tiles. Small whole numbers make every sum exact, so that a
// misplaced element shows at any size.

#include <algorithm>
#include <numeric>
#include <random>

#include "mezzo/ops/conv/kernels.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/matmul/panel.h"
#include "mezzo/tests/support/compare.h"

namespace mezzo {
namespace {

class CpuProducts : public testing::Test {
 protected:
  int64_t between(int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random_); }

  Tensor whole_numbers(const Shape& shape) {
    const Tensor tensor = Tensor::empty(shape);
    std::generate_n(tensor.data<float>(), tensor.numel(), [&] { return static_cast<float>(between(-3, 3)); });
    return tensor;
  }

  ConvAxis any_axis() {
    const ConvAxis axis{between(1, 11), between(1, 4), between(1, 4), between(0, 5), between(1, 2) * between(1, 3)};
    return axis.reach() <= axis.length + 2 * axis.padding ? axis : any_axis();
  }

  void check_convolution(const ConvGeometry& of) {
    SCOPED_TRACE(testing::PrintToString(std::pair(of.x_shape(), of.weight_shape())));
    ConvTask task{ConvPass::kForward, of, DType::kFloat32, Device::cpu(), false};
    task.x = whole_numbers(of.x_shape());
    task.weight = whole_numbers(of.weight_shape());
    task.dy = whole_numbers(of.y_shape());
    for (const std::vector<float>& expected : by_definition(task)) {
      EXPECT_TRUE(has_values(convolve(Cpu(), task).values, expected)) << "pass " << static_cast<int>(task.pass);
      task.pass = task.pass == ConvPass::kForward ? ConvPass::kInputGradient : ConvPass::kWeightGradient;
    }
  }

 private:
  // The output, the input's gradient and the weight's.
  static std::array<std::vector<float>, 3> by_definition(const ConvTask& task) {
    const auto& [batch, rows, columns, in, out, groups] = task.geometry;
    const float* x = task.x.data<float>();
    const float* weight = task.weight.data<float>();
    const float* dy = task.dy.data<float>();
    std::array results{std::vector<float>(task.dy.numel()), std::vector<float>(task.x.numel()),
                       std::vector<float>(task.weight.numel())};
    const int64_t taps = rows.filter * columns.filter;
    const int64_t depth = in / groups;
    for (int64_t i = 0; i < task.dy.numel() * taps; ++i) {
      const auto [output, tap] = std::div(i, taps);
      const auto [pixel, filter] = std::div(output, out);
      const auto [line, q] = std::div(pixel, columns.out_length());
      const auto [image, p] = std::div(line, rows.out_length());
      const int64_t h = p * rows.stride - rows.padding + tap / columns.filter * rows.dilation;
      const int64_t w = q * columns.stride - columns.padding + tap % columns.filter * columns.dilation;
      if (h < 0 || h >= rows.length || w < 0 || w >= columns.length) continue;
      const int64_t in_x = ((image * rows.length + h) * columns.length + w) * in + filter / (out / groups) * depth;
      const int64_t in_weight = (filter * taps + tap) * depth;
      for (int64_t c = 0; c < depth; ++c) {
        results[0][output] += x[in_x + c] * weight[in_weight + c];
        results[1][in_x + c] += dy[output] * weight[in_weight + c];
        results[2][in_weight + c] += dy[output] * x[in_x + c];
      }
    }
    return results;
  }

  std::mt19937 random_{11};
};

TEST_F(CpuProducts, ConvolutionsOfAnyGeometry) {
  for (int trial = 0; trial < 150; ++trial) {
    const int64_t groups = between(1, 3);
    check_convolution({between(1, 3), any_axis(), any_axis(), groups * between(1, 9), groups * between(1, 20), groups});
  }
}

TEST_F(CpuProducts, ConvolutionsOfSeveralBandsAndPanels) {
  check_convolution({3, {37, 3, 1, 1, 1}, {41, 3, 1, 1, 1}, 3, 5, 1});
  check_convolution({5, {45, 3, 2, 1, 1}, {47, 3, 2, 1, 1}, 2, 3, 1});
  check_convolution({2, {5, 3, 1, 1, 1}, {4, 3, 2, 1, 1}, 140, 200, 2});
  check_convolution({2, {40, 3, 1, 30, 30}, {70, 3, 1, 30, 30}, 2, 3, 1});
}

TEST_F(CpuProducts, AWideStrideOrDilationTakesNoMemory) {
  constexpr int64_t kHuge = 1 << 30;
  check_convolution({2, {5, 2, kHuge, kHuge, 1}, {4, 3, kHuge, kHuge, 1}, 3, 4, 1});
  check_convolution({2, {5, 3, 1, kHuge, kHuge}, {4, 3, 1, kHuge, kHuge}, 3, 4, 1});
}

TEST_F(CpuProducts, MatmulsOfSeveralTasks) {
  for (int layout = 0; layout < 4; ++layout) {
    const Gemm of{101, layout < 2 ? 530 : 19, layout < 2 ? 7 : 300, layout % 2 == 0, layout % 3 == 0, false, 2};
    const Tensor a = whole_numbers({of.batch, of.rows, of.inner});
    const Tensor b = whole_numbers({of.batch, of.inner, of.columns});
    const Tensor out = Tensor::empty({of.batch, of.rows, of.columns});
    gemm(Cpu(), of, a, b, out);
    std::vector<float> expected(out.numel());
    for (int64_t at = 0; at < out.numel(); ++at) {
      const auto [row, j] = std::div(at, of.columns);
      const auto [matrix, i] = std::div(row, of.rows);
      const float* left = a.data<float>() + matrix * of.rows * of.inner;
      const float* right = b.data<float>() + matrix * of.inner * of.columns;
      for (int64_t k = 0; k < of.inner; ++k) {
        expected[at] += left[of.transpose_a ? k * of.rows + i : i * of.inner + k] *
                        right[of.transpose_b ? j * of.inner + k : k * of.columns + j];
      }
    }
    EXPECT_TRUE(has_values(out, expected)) << "layout " << layout;
  }
}

TEST_F(CpuProducts, EveryVectorUnitGivesTheSameBits) {
  for (int64_t columns = 1; columns <= Panel::kMostColumns; ++columns) {
    const int64_t rows = between(1, 20);
    const int64_t inner = between(1, 300);
    const std::vector<float> a = random_normal({rows, inner}).values();
    const Tensor b = random_normal({columns, inner});
    const std::vector<float> right = b.values();
    const auto product_on = [&](VectorUnit unit) {
      std::vector<float> out(rows * columns);
      mma_sync({a.data(), evenly_spaced(rows, inner), evenly_spaced(inner, 1)},
               Panel::of_columns(Elements(b), 0, inner, columns), {out.data(), evenly_spaced(rows, columns)}, unit);
      return out;
    };
    std::vector<double> expected(rows * columns);
    for (int64_t at = 0; at < rows * columns; ++at)
      expected[at] = std::inner_product(&a[at / columns * inner], a.data() + (at / columns + 1) * inner,
                                        &right[at % columns * inner], 0.0);
    EXPECT_TRUE(is_close(product_on(VectorUnit::kAvx2), expected, tolerance_of(Precision::kFp32))) << columns;
    EXPECT_EQ(product_on(VectorUnit::kAvx2), product_on(widest_vector_unit())) << columns;
  }
}

}  // namespace
}  // namespace mezzo
