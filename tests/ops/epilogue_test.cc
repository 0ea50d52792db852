// The fusions around matmuls and row norms, against the same expression with fusion off.

#include <cmath>

#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/ops/matmul/task.h"
#include "mezzo/tests/support/fusion_trial.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Epilogues);

void check_fused(const Expression& expression, Device device, const Shape& shape = {3, 47, 24}) {
  const ExecutionOptions variants[] = {{.deterministic = true, .recompute_above = 0, .recompute_from = 0},
                                       {.deterministic = true, .matmul_unit = MatmulUnit::kCudaCores}};
  for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16, Precision::kFp32})) {
    // On the CPU only the order of FP32 sums differs.
    const double tolerance = device.is_cuda() ? 2 * tolerance_of(precision) : tolerance_of(Precision::kFp32);
    FusionTrial{device, precision, shape}.check(expression, variants, tolerance);
  }
}

TEST_P(Epilogues, EachActivationBetweenTwoProducts) {
  for (const auto activation : {gelu, gelu_tanh, silu})
    check_fused([=](Parts& parts, const Tensor& x) { return parts.layer_norm(x + parts.mlp(x, activation)); }, device);
  // One rounding can flip a ReLU, so its input is far from 0.
  check_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor sides =
            Tensor::from_values({20, -20, 20, 20, -20, -20, 20, -20}, {8}, DType::kFloat32, x.device());
        return parts.linear(relu(linear(x, parts.leaf({8, 24}, 0.2F), sides)), 8);
      },
      device);
}

TEST_P(Epilogues, GatedUnitsAndSeveralProductsOfOneInput) {
  for (const auto activation : {gelu, silu}) {
    for (const bool gate_comes_first : {false, true}) {
      check_fused(
          [=](Parts& parts, const Tensor& x) {
            const auto project = [&] {
              return activation == gelu ? parts.linear(x, 200) : linear(x, parts.leaf({200, 72}, 0.1F));
            };
            const Tensor first = gate_comes_first ? activation(project()) : project();
            const Tensor second = gate_comes_first ? project() : activation(project());
            return x + parts.linear(first * second, 72);
          },
          device, {3, 47, 72});
    }
  }
}

TEST_P(Epilogues, SumsOfLinearLayers) {
  const auto adapted = [](Parts& parts, const Tensor& x, int64_t out, float factor) {
    const Tensor narrow = linear(x, parts.leaf({16, x.size(-1)}, 0.1F));
    return parts.linear(x, out) + linear(narrow, parts.leaf({out, 16}, 0.2F)) * factor;
  };
  const Expression expressions[] = {
      [&](Parts& parts, const Tensor& x) {
        const Tensor gate = silu(adapted(parts, x, 200, 0.5F));
        return parts.layer_norm(x + adapted(parts, gate * adapted(parts, x, 200, -3), 72, 1));
      },
      // More readers than one kernel has terms.
      [&](Parts& parts, const Tensor& x) {
        Tensor y = adapted(parts, x, 136, 2);
        for (int i = 0; i < 3; ++i) y = y * tanh(adapted(parts, x, 136, 100));
        return y;
      },
      [](Parts& parts, const Tensor& x) {
        const Tensor held = matmul(x, parts.leaf({72, 80}, 0.1F));
        return tanh(held + matmul(tanh(x), parts.leaf({72, 80}, 0.1F))) * held;
      },
      [](Parts& parts, const Tensor& x) { return parts.linear(parts.linear(x, 24), 72) * 0.2F + x; },
      [](Parts& parts, const Tensor& x) { return parts.layer_norm(x + parts.linear(tanh(x), 72)); }};
  for (const Expression& expression : expressions) check_fused(expression, device, {3, 47, 72});
}

TEST_P(Epilogues, BothGradientsOfANarrowLayer) {
  if (!device.is_cuda()) GTEST_SKIP() << "the CPU has no such kernel";
  const ExecutionOptions variants[] = {{.deterministic = true}};
  for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16})) {
    for (const auto& [rank, out] : {std::pair{16, 1096}, {8, 2048}, {16, 264}}) {
      FusionTrial{device, precision, {3, 371, rank}}.check(
          [&](Parts& parts, const Tensor& x) { return parts.linear(x, out); }, variants, tolerance_of(precision));
    }
  }
}

TEST_P(Epilogues, SumsThatShareAPass) {
  check_fused(
      [](Parts& parts, const Tensor& x) {
        const auto of_samples = [&] { return cast(parts.leaf({3, 1, 24}), x.dtype()); };
        const Tensor shifted = parts.layer_norm(x) * of_samples();
        const Tensor y = parts.linear(shifted + of_samples(), 24) * of_samples();
        // This one's gradient waits for a sum.
        return y * cast(mean_along(y * y, 1, true), x.dtype()) + cast(parts.leaf({24}), x.dtype());
      },
      device, {3, 80, 24});
}

TEST_P(Epilogues, APointwiseConvolutionWithABiasIsALinearLayer) {
  const ExecutionOptions variants[] = {{.deterministic = true, .recompute_above = 0, .recompute_from = 0}};
  const auto biased = [](Parts& parts, const Tensor& x, int64_t out) {
    const Tensor weight = parts.leaf({out, 1, 1, x.size(3)}, 0.2F);
    return conv2d(x, weight, {.bias = parts.leaf({out})});
  };
  for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16})) {
    FusionTrial{device, precision, {3, 7, 7, 24}}.check(
        [&](Parts& parts, const Tensor& x) { return biased(parts, gelu(biased(parts, x, 72)), 16); }, variants,
        2 * tolerance_of(precision));
  }
}

TEST_P(Epilogues, FewNarrowGroupsRunAsOneConvolution) {
  const ExecutionOptions variants[] = {{.deterministic = true}};
  FusionTrial{device, Precision::kFp16, {4, 128, 130, 24}}.check(
      [](Parts& parts, const Tensor& x) {
        return conv2d(x, parts.leaf({48, 3, 3, 8}, 0.1F), {.stride = 2, .padding = 1, .groups = 3});
      },
      variants, 2 * tolerance_of(Precision::kFp16));
}

TEST_P(Epilogues, AGainMakesTheStreamFp32) {
  const Expression blocks = [](Parts& parts, Tensor x) {
    for (int block = 0; block < 4; ++block) {
      const Tensor branch = parts.mlp(x, gelu);
      x = block == 1 ? x + branch : x + branch * parts.leaf({x.size(-1)});
    }
    return parts.linear(x, 8);
  };
  check_fused(blocks, device);
  check_fused(blocks, device, {5, 104});
}

TEST_P(Epilogues, AConvolutionsBiasAndAGainInHalves) {
  check_fused(
      [](Parts& parts, Tensor x) {
        for (int block = 0; block < 2; ++block) {
          const Tensor filter = parts.leaf({16, 3, 3, 1}, 0.3F);
          const Tensor branch =
              parts.mlp(conv2d(x, filter, {.padding = 1, .groups = 16, .bias = parts.leaf({16})}), gelu);
          x = cast(parts.leaf({16}), branch.dtype()) * branch + x;
        }
        return x;
      },
      device, {2, 9, 8, 16});
}

TEST_P(Epilogues, AConvolutionsBiasAndAnActivationWhoseInputIsNotKept) {
  // One rounding can flip a ReLU, so its input is far from 0.
  const Tensor sides = Tensor::from_values({9, -9, 8, 7, -8, -7, 10, -10}, {8}, DType::kFloat32, device);
  const auto biased = [](Parts& parts, const Tensor& x, const Tensor& bias) {
    return conv2d(x, parts.leaf({bias.numel(), 3, 3, 24}, 0.05F), {.padding = 1, .bias = bias});
  };
  check_fused([&](Parts& parts, const Tensor& x) { return relu(biased(parts, x, parts.keep(sides.clone()))); }, device,
              {2, 9, 8, 24});
  check_fused(
      [&](Parts&, const Tensor& x) {
        const Tensor of_frozen_layer = [&] {
          Parts frozen{device};
          const NoGrad no_grad;
          return gelu(biased(frozen, x, frozen.leaf({24})));
        }();
        return x + of_frozen_layer;
      },
      device, {2, 9, 8, 24});
}

TEST_P(Epilogues, RowsOfEveryWidth) {
  for (const int64_t width : {8, 96, 100, 520, 1288, 4096, 4104}) {
    SCOPED_TRACE(width);
    check_fused(
        [=](Parts& parts, const Tensor& x) {
          const Tensor first = parts.linear(x, width);
          const Tensor stream = first + parts.linear(x, width);
          const Tensor normed = parts.layer_norm(stream);
          return stream + normed + rms_norm(stream, parts.leaf({width}));
        },
        device, {9, 8});
  }
}

TEST_P(Epilogues, ALayerAlongTheTokens) {
  check_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor mixed = parts.linear(transpose(parts.layer_norm(x), 1, 2), 47);
        return rms_norm(x + transpose(mixed, 1, 2), parts.leaf({24}));
      },
      device);
}

TEST_P(Epilogues, AResultThatIsUsedTwice) {
  check_fused(
      [](Parts& parts, const Tensor& x) {
        const Tensor normed = parts.layer_norm(x);
        const Tensor hidden = parts.linear(normed, 24);
        const Tensor activated = gelu(hidden);
        return parts.linear(activated, 24) * sigmoid(hidden) + activated + normed;
      },
      device);
}

TEST_P(Epilogues, ColumnSumsOfManyRows) {
  check_fused([](Parts& parts, const Tensor& x) { return sigmoid(x + cast(parts.leaf({2, 40}), x.dtype())); }, device,
              {1100, 2, 40});
}

// Both ways in which users take a projection apart, and one that leaves gaps.
TEST_P(Epilogues, AttentionReadsOneProjectionInPlace) {
  for (const auto [way, length] : {std::pair{0, 47}, {0, 130}, {1, 47}, {2, 47}}) {
    SCOPED_TRACE(way);
    check_fused(
        [=](Parts& parts, const Tensor& x) {
          const Tensor weight = parts.leaf({384, 24}, 0.1F);
          const Tensor all = linear(x, weight, parts.leaf({384}, 0.1F));
          if (way == 0) return parts.linear(self_attention(all, 2, {.causal = true}), 8);
          const Tensor three = permute(reshape(all, {3, length, 3, 2, 64}), {2, 0, 3, 1, 4});
          const Tensor mixed = attention(select(three, 0, 0), select(three, 0, way == 1 ? 1 : 0), select(three, 0, 2));
          return parts.linear(reshape(transpose(mixed, 1, 2), {3, length, 128}), 8);
        },
        device, {3, length, 24});
  }
}

// The keys have a second reader, without which their bias would have no gradient but rounding.
TEST_P(Epilogues, ThreeProjectionsOfOneInputRunAsOne) {
  const Expression block = [](Parts& parts, const Tensor& x) {
    const Tensors projected = {parts.linear(x, 32), parts.linear(x, 32), parts.linear(x, 32)};
    const auto heads = [&](int i) { return transpose(reshape(projected[i], {3, 47, 2, 16}), 1, 2); };
    const Tensor mixed = reshape(transpose(attention(heads(0), heads(1), heads(2)), 1, 2), {3, 47, 32});
    EXPECT_EQ(node_of(projected[0]) != nullptr, execution().fuse);
    return mixed + projected[1];
  };
  const ExecutionOptions fused[] = {{.deterministic = true}};
  FusionTrial{device, Precision::kFp16, {3, 47, 24}}.check(block, fused, 2 * tolerance_of(Precision::kFp16));
}

TEST_P(Epilogues, CrossEntropyOfPaddedRows) {
  for (const int64_t classes : {304, 4099}) {
    SCOPED_TRACE(classes);
    const auto labels = Tensor::from_labels({0, static_cast<int32_t>(classes - 1), 7, kIgnoredLabel, 299, 1}, device);
    check_fused(
        [&](Parts& parts, const Tensor& x) {
          return cross_entropy(reshape(parts.linear(x, classes), {6, -1}), labels, {.label_smoothing = 0.1F});
        },
        device, {2, 3, 16});
  }
  check_fused([](Parts& parts, const Tensor& x) { return tanh(parts.linear(x, 257)); }, device);
}

TEST_P(Epilogues, LogitsThatSomebodyHoldsAreNotOverwritten) {
  const ExecutionScope execution({.recompute_from = 0});
  const PrecisionScope precision(Precision::kFp16);
  for (const int64_t classes : {264, 265}) {
    Parts parts{device};
    const Tensor x = parts.leaf({2, 8});
    const Tensor logits = linear(x, parts.leaf({classes, 8}));
    backward(cross_entropy(logits, Tensor::from_labels({0, 1}, device)));
    EXPECT_TRUE(is_close(logits, linear(x, parts.leaves[1]), 0));
  }
}

TEST_P(Epilogues, AViewWritesThroughButKeepsWhatItRead) {
  const Tensor x = require_grad(Tensor::from_values({1, 2, 3, 4}, {2, 2}, DType::kFloat32, device));
  select(transpose(x, 0, 1), 1, 1).fill(0);
  const Tensor column = select(x, 1, 1);
  x.fill(9);
  EXPECT_TRUE(has_values(column, {2, 0}));
  if (device.is_cuda()) return;
  const Tensor row = slice(x, 0, 0, 1);
  x.data<float>()[0] = 5;
  EXPECT_TRUE(has_values(row, {9, 9}));
}

using ActivatingKernel = OnGpu;

TEST_F(ActivatingKernel, TheFormWithTwoKernelsChecksItsProductToo) {
  for (const float value : {10'000.0F, 1.0F}) {
    const OverflowScope overflows(device);
    GemmTask product;
    product.problem = {130, 8, 8, false, true};
    product.a = Tensor::full({130, 8}, value, DType::kFloat16, device);
    product.b = Tensor::full({8, 8}, -1, DType::kFloat16, device);
    if_cuda(device, [&](auto cuda) { multiply_then_activate(cuda, {product, Op::kRelu, empty_like(product.a)}); });
    EXPECT_EQ(overflows.reader()(), value > 1);
  }
}

// The tuner may pick either form, so each is held against the CPU, on ragged sizes and with many tiles to a block.
TEST_F(ActivatingKernel, MatchesTheCpu) {
  for (const auto [rows, inner, columns] : {std::tuple{130, 8, 8}, {300, 200, 136}, {9000, 400, 520}}) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      const Tensor a = random_normal({rows, inner}).to(dtype);
      const Tensor b = random_normal({columns, inner}, 2 / std::sqrt(static_cast<float>(inner))).to(dtype);
      const Tensor bias = random_normal({columns}).to(dtype);
      const Tensor x = require_grad(linear(a, b, bias));
      const Tensor y = gelu(x);
      backward(y, linear(a, b));
      const double tolerance = tolerance_of(dtype == DType::kFloat16 ? Precision::kFp16 : Precision::kBf16);
      const auto blank = [&] { return Tensor::full(x.shape(), kNan, dtype, device); };
      if_cuda(device, [&](auto cuda) {
        GemmTask product;
        product.problem = {rows, columns, inner, false, true};
        product.a = a.to(device);
        if (!has_activating_kernel(cuda, product, false)) return;
        for (const TileSchedule schedule :
             {TileSchedule::kPingPong, TileSchedule::kPingPongInPairs, TileSchedule::kCooperative}) {
          SCOPED_TRACE(testing::Message()
                       << rows << " rows of " << name_of(dtype) << ", schedule " << static_cast<int>(schedule));
          product.b = b.to(device);
          product.bias = bias.to(device);
          product.problem.transpose_b = true;
          const ActivatedGemm forward{product, Op::kGelu, blank(), blank()};
          multiply_and_activate(cuda, forward, schedule);
          EXPECT_TRUE(is_close(forward.x, x, tolerance));
          EXPECT_TRUE(is_close(forward.activated, y, tolerance));

          product.b = transpose(b, 0, 1).to(device);
          product.problem.transpose_b = false;
          const ActivatedGemm back{product, Op::kGelu, x.detach().to(device), blank(), blank()};
          const Tensor parts = multiply_and_activate(cuda, back, schedule);
          EXPECT_TRUE(is_close(back.of_x, grad(x), tolerance));
          EXPECT_TRUE(is_close(back.activated, y, tolerance));
          EXPECT_TRUE(is_close(sum_along(reshape(parts, {-1, columns}), 0), sum_along(back.of_x, 0), 1e-4));
        }
      });
    }
  }
}

// They add in the same order. The sizes give a block several tiles, and end within a tile's left half.
TEST_F(ActivatingKernel, EachScheduleGivesTheSameBitsInEachForm) {
  constexpr int64_t kRows = 9000;
  constexpr int64_t kColumns = 1096;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const auto draw = [&](const Shape& shape) { return random_normal(shape, 0.3F).to(dtype).to(device); };
    const auto blank = [&] { return Tensor::full({kRows, kColumns}, kNan, dtype, device); };
    const auto product = [&](const Tensor& a, bool is_forward) {
      const int64_t inner = a.size(1);
      return GemmTask{{kRows, kColumns, inner, false, is_forward},
                      a,
                      draw(is_forward ? Shape{kColumns, inner} : Shape{inner, kColumns}),
                      {kRows, kColumns}};
    };
    const Tensor input = draw({kRows, 328});
    const Tensor narrow = draw({kRows, 16});
    GemmTask gate = product(input, true);
    gate.bias = draw({kColumns});
    const GemmTask up = sum_of(product(input, true), product(narrow, true)).value();
    const GemmTask gradient = sum_of(product(input, false), product(narrow, false)).value();
    const Tensor given[] = {draw({kRows, kColumns}), draw({kRows, kColumns})};
    GemmTask adding = up;
    adding.addend = given[0];
    if_cuda(device, [&](auto cuda) {
      if (!has_activating_kernel(cuda, gate, false)) GTEST_SKIP() << "it needs compute capability 9.0";
      const auto results_of = [&](TileSchedule schedule) {
        std::vector<Tensor> results;
        const auto result = [&] { return results.emplace_back(blank()); };
        const ActivatedGemm forms[] = {{adding, Op::kRelu, result()},
                                       {gradient, Op::kRelu, result()},
                                       {up, Op::kSilu, given[0], result(), {}, result()},
                                       {up, Op::kSilu, result(), result(), {}, result(), {}, &gate},
                                       {gradient, Op::kSilu, given[0], result(), result(), given[1], result()}};
        for (const ActivatedGemm& form : forms) multiply_and_activate(cuda, form, schedule);
        return results;
      };
      const std::vector<Tensor> expected = results_of(TileSchedule::kPingPong);
      for (const TileSchedule schedule : {TileSchedule::kPingPongInPairs, TileSchedule::kCooperative}) {
        const std::vector<Tensor> actual = results_of(schedule);
        for (size_t i = 0; i < expected.size(); ++i)
          EXPECT_TRUE(has_values(sum(abs(actual[i] - expected[i])), {0}))
              << i << " of schedule " << static_cast<int>(schedule);
      }
    });
  }
}

}  // namespace
}  // namespace mezzo
