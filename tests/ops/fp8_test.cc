#include <gmock/gmock.h>

#include "mezzo/ops/matmul/fp8/task.h"
#include "mezzo/tests/support/every_number.h"
#include "mezzo/tests/support/fusion_trial.h"

namespace mezzo {
namespace {

using Fp8Ops = OnDeviceWithFp8;
MEZZO_RUN_ON(Fp8Ops, "cpu", "cuda");

// The finite sizes of a format in the order of their codes, from its definition alone.
std::vector<double> fp8_sizes(bool is_e4m3) {
  const int steps = is_e4m3 ? 8 : 4;
  std::vector<double> sizes{0};
  for (double step = is_e4m3 ? 0x1p-9 : 0x1p-16; sizes.back() < (is_e4m3 ? 448 : 57344);) {
    if (sizes.back() == 2 * steps * step) step *= 2;
    sizes.push_back(sizes.back() + step);
  }
  return sizes;
}

size_t nearest_code(const std::vector<double>& sizes, double size) {
  const size_t above = std::ranges::lower_bound(sizes, std::min(size, sizes.back())) - sizes.begin();
  if (above == 0) return 0;
  const double middle = (sizes[above - 1] + sizes[above]) / 2;
  return size > middle || (size == middle && above % 2 == 0) ? above : above - 1;
}

TEST(Fp8Formats, DecodeAll256Codes) {
  for (const Fp8Format& format : {e4m3(), e5m2()}) {
    const std::vector<double> sizes = fp8_sizes(format.is_e4m3());
    EXPECT_EQ(sizes.size(), format.is_e4m3() ? 127 : 124);
    for (size_t code = 0; code < 256; ++code) {
      const float value = format.decode(code);
      const size_t place = code % 128;
      if (place < sizes.size()) {
        EXPECT_EQ(value, code < 128 ? sizes[place] : -sizes[place]) << code;
      } else {
        EXPECT_TRUE(place == 124 ? std::isinf(value) : std::isnan(value)) << code;
      }
    }
  }
}

// Among them are all values of both formats, and all midpoints.
TEST_P(Fp8Ops, EveryFp16ValueRoundsToTheNearestEvenAndSaturates) {
  const Tensor matrix = every_number_of(DType::kFloat16, device);
  const std::vector<float> values = matrix.values();
  for (const Fp8Format& format : {e4m3(), e5m2()}) {
    const Tensor earlier =
        Tensor::from_values({format.largest / format.headroom, 1, 0, 0, 0}, {5}, DType::kFloat32, device);
    const Tensor seen = Tensor::zeros({3}, DType::kFloat32, device);
    const Tensor inverse_scale = Tensor::zeros({}, DType::kFloat32, device);
    const Tensor both = Tensor::empty({2, 256, 256}, DType::kUInt8, device);
    dispatch(device, [&](auto backend) {
      const Fp8Job job{{256, 256, format, earlier.data<Fp8Scale>(), seen.data<Fp8Amax>(), both.data<uint8_t>(),
                        both.data<uint8_t>() + values.size(), inverse_scale.data<float>()},
                       matrix};
      cast_to_fp8(backend, {&job, 1});
    });
    std::vector<uint8_t> codes(both.numel());
    both.read_bytes(codes.data());
    const std::vector<double> sizes = fp8_sizes(format.is_e4m3());
    float clipped = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      const bool is_number = std::isfinite(values[i]);
      const size_t expected = is_number ? nearest_code(sizes, std::abs(values[i])) + (i >> 15) * 128 : 0x7F;
      ASSERT_EQ(codes[i], expected) << values[i];
      ASSERT_EQ(codes[values.size() + i % 256 * 256 + i / 256], expected) << values[i];
      if (is_number && std::abs(values[i]) > sizes.back()) ++clipped;
    }
    EXPECT_EQ(inverse_scale.item(), 1);
    EXPECT_TRUE(has_values(seen, {65504, clipped, 65536}));
  }
}

Tensor rounded_to_fp8(const Tensor& x, bool is_e4m3) {
  const std::vector<double> sizes = fp8_sizes(is_e4m3);
  std::vector<float> values = x.values();
  const double maximum = std::ranges::max(abs(x.detach()).values());
  const double scale = std::exp2(std::floor(std::log2((is_e4m3 ? 448 / 2 : 57344 / 8) / maximum)));
  for (float& value : values)
    value = static_cast<float>(std::copysign(sizes[nearest_code(sizes, std::abs(value) * scale)], value) / scale);
  return Tensor::from_values(values, x.shape());
}

TEST_P(Fp8Ops, AllThreeProductsAreThoseOfTheRoundedOperands) {
  struct Sizes {
    bool is_linear;
    int64_t rows, in, out;
    bool fuses = true;
  };
  // The last two have their outputs padded.
  for (const Sizes& each : {Sizes{true, 35, 48, 80},
                            {false, 70, 32, 16},
                            {true, 1, 16, 16},
                            {true, 9, 16, 257},
                            {true, 9, 16, 264, false}}) {
    const ExecutionScope execution({.fuse = each.fuses});
    const auto draw = [&](const Shape& shape, float deviation) {
      return random_normal(shape, deviation).to(DType::kFloat16).to(device);
    };
    const Tensor x = require_grad(draw({2, each.rows, each.in}, 30));
    const Tensor w = require_grad(draw(each.is_linear ? Shape{each.out, each.in} : Shape{each.in, each.out}, 0.01F));
    const Tensor bias = require_grad(draw({each.out}, 1));
    const Tensor dy = draw({2, each.rows, each.out}, 0.1F);
    const auto run = [&](const Tensor& a, const Tensor& b, const Tensor& shift, const Tensor& gradient) {
      Tensor y = each.is_linear ? linear(a, b, shift) : matmul(a, b);
      backward(y, gradient);
      return y;
    };
    const Tensor x8 = require_grad(rounded_to_fp8(x, true));
    const Tensor w8 = require_grad(rounded_to_fp8(w, true));
    const Tensor expected = run(x8, w8, Tensor::from_values(bias.values(), bias.shape()), rounded_to_fp8(dy, false));
    const PrecisionScope fp8({.mode = Precision::kFp8, .every_op = true});
    const double tolerance = tolerance_of(Precision::kFp16);
    EXPECT_TRUE(is_close(run(x, w, bias, dy), expected, tolerance)) << each.out;
    EXPECT_TRUE(is_close(grad(x), grad(x8), tolerance)) << each.out;
    EXPECT_TRUE(is_close(grad(w), grad(w8), tolerance)) << each.out;
    if (each.is_linear) {
      EXPECT_TRUE(is_close(grad(bias), sum_along(reshape(dy, {-1, each.out}), 0), tolerance));
    }
  }
}

void check_fused_in_fp8(const Expression& expression, Device device, const Shape& shape) {
  const ExecutionOptions variants[] = {{.deterministic = true},
                                       {.deterministic = true, .recompute_above = 0, .recompute_from = 0}};
  // The GPU's two forms of an activation differ in the last of 16 bits, which now and then moves one of 8.
  FusionTrial{device, Precision::kFp8, shape}.check(expression, variants, device.is_cuda() ? 0.01 : 1e-5);
}

// On compute capability 9.0, a product of 128 rows or more does the casts itself.
TEST_P(Fp8Ops, CastsTakeInANormAnActivationAndItsSlope) {
  for (const auto activation : {gelu, gelu_tanh, silu, relu}) {
    const Expression layers = [=](Parts& parts, const Tensor& x) {
      return parts.linear(activation(parts.linear(parts.layer_norm(x), 208)), 48);
    };
    check_fused_in_fp8(layers, device, {3, 7, 32});
    if (device.is_cuda()) check_fused_in_fp8(layers, device, {3, 91, 32});
  }
}

TEST_P(Fp8Ops, EachBlockTakesManyTiles) {
  if (!device.is_cuda()) GTEST_SKIP() << "the CPU has no tiles";
  const Expression layers = [](Parts& parts, const Tensor& x) {
    return parts.linear(gelu(parts.linear(parts.layer_norm(x), 1552)), 144);
  };
  check_fused_in_fp8(layers, device, {4001, 144});
  const Expression unit = [](Parts& parts, const Tensor& x) {
    const Tensor normed = parts.layer_norm(x);
    // Its two forms agree in every bit, where the product would magnify those in which a SiLU's differ.
    const Tensor gate = relu(linear(normed, parts.leaf({1552, 144}, 0.1F)));
    return parts.linear(gate * linear(normed, parts.leaf({1552, 144}, 0.1F)), 144);
  };
  check_fused_in_fp8(unit, device, {4001, 144});
}

TEST_P(Fp8Ops, ResultsMayHaveOtherReadersAndTypes) {
  const Expression expressions[] = {
      [](Parts& parts, const Tensor& x) {
        const Tensor normed = rms_norm(x + parts.linear(x, 32), parts.leaf({32}));
        return parts.linear(normed, 32) + matmul(normed, parts.leaf({32, 32}, 0.2F)) + normed;
      },
      [](Parts& parts, const Tensor& x) {
        const Tensor hidden = parts.linear(x, 32);
        const Tensor activated = silu(hidden);
        return matmul(activated, parts.leaf({32, 32}, 0.2F)) + activated + hidden;
      },
      [](Parts& parts, const Tensor& x) { return parts.mlp(x * parts.leaf({32}), gelu); },
      [](Parts& parts, const Tensor& x) { return parts.linear(reshape(parts.layer_norm(x), {-1, 64}), 16); },
      [](Parts& parts, const Tensor& x) { return tanh(parts.linear(x, 48)); },
      // One of the two products stays in 16 bits.
      [](Parts& parts, const Tensor& x) { return parts.linear(gelu(parts.linear(parts.layer_norm(x), 48)), 8); },
      [](Parts& parts, const Tensor& x) {
        return parts.linear(gelu(parts.linear(parts.linear(parts.layer_norm(x), 24), 48)), 16);
      }};
  for (const Expression& expression : expressions) {
    SCOPED_TRACE(&expression - expressions);
    check_fused_in_fp8(expression, device, {device.is_cuda() ? 70 : 5, 2, 32});
  }
}

// Layers with no bias have their gradients cast together. On a GPU, the first two are one kernel from 128 rows.
TEST_P(Fp8Ops, CastsTakeInAGatedUnitAndItsGradients) {
  for (const auto activation : {silu, gelu}) {
    for (const bool gate_comes_first : {false, true}) {
      const Expression unit = [=](Parts& parts, const Tensor& x) {
        const Tensor hidden = parts.linear(x, 80);
        const auto project = [&] { return linear(hidden, parts.leaf({208, 80}, 0.1F)); };
        const Tensor first = gate_comes_first ? activation(project()) : project();
        const Tensor second = gate_comes_first ? project() : activation(project());
        return parts.linear(first * second, 48);
      };
      check_fused_in_fp8(unit, device, {3, 7, 24});
      if (device.is_cuda()) check_fused_in_fp8(unit, device, {3, 91, 24});
    }
  }
}

// Adapters of rank 8 stay in 16 bits.
TEST_P(Fp8Ops, LayersShareAnInputAndSumWithTheirAdapters) {
  const auto adapted = [](Parts& parts, const Tensor& x, int64_t out) {
    const Tensor narrow = linear(x, parts.leaf({8, x.size(-1)}, 0.1F));
    const Tensor base = parts.linear(x, out);
    return base + linear(narrow, parts.leaf({out, 8}, 0.2F)) * 0.5F;
  };
  const Expression expressions[] = {
      [](Parts& parts, const Tensor& x) {
        const Tensor normed = parts.layer_norm(x);
        const Tensor gate = silu(parts.linear(normed, 208));
        return parts.linear(gate * parts.linear(normed, 208), 80);
      },
      [&](Parts& parts, const Tensor& x) {
        const Tensor gate = silu(adapted(parts, x, 208));
        return adapted(parts, gate * adapted(parts, x, 208), 80);
      },
      [&](Parts& parts, const Tensor& x) {
        const Tensors three = {adapted(parts, x, 80), adapted(parts, x, 144), adapted(parts, x, 96)};
        return concatenate(three, 2);
      },
      [&](Parts& parts, const Tensor& x) { return parts.layer_norm(x + adapted(parts, tanh(x), 80)); }};
  const ExecutionOptions variants[] = {{.deterministic = true},
                                       {.deterministic = true, .recompute_above = 0, .recompute_from = 0}};
  for (const Expression& expression : expressions) {
    SCOPED_TRACE(&expression - expressions);
    // A GPU rounds a sum once, and that moves some codes of each later cast by a step of an eighth or a quarter.
    FusionTrial{device, Precision::kFp8, {3, 47, 80}}.check(expression, variants, device.is_cuda() ? 0.04 : 1e-5);
  }
}

TEST_P(Fp8Ops, AHeadsGradientIsCastOverItsLogits) {
  std::vector<int32_t> ids(141);
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = i % 9 == 0 ? kIgnoredLabel : static_cast<int32_t>(i * 37 % 300);
  const Tensor labels = Tensor::from_labels(ids, device);
  // A GPU does that for long rows, padded or not, and for those of which only a part fits in shared memory.
  for (const int64_t classes : {304, 4112, 5001, device.is_cuda() ? 151'936 : 320}) {
    for (const float smoothing : {0.0F, 0.1F}) {
      SCOPED_TRACE(testing::Message() << classes << " classes, smoothed by " << smoothing);
      const Expression loss = [&](Parts& parts, const Tensor& x) {
        const auto head = [&] { return linear(parts.linear(x, 32), parts.leaf({classes, 32}, 0.3F)); };
        // Two layers read the gradient of a sum.
        const Tensor mean =
            cross_entropy(classes == 4112 && smoothing > 0 ? head() + head() : head(), labels, {smoothing});
        return mean * 4096;
      };
      check_fused_in_fp8(loss, device, {141, 24});  // a width that keeps the other layers in 16 bits
    }
  }
}

// Its terms have scales far apart, and its tiles go in bands. The tuner may pick cuBLAS, so the kernel is called here.
TEST_P(Fp8Ops, TheWarpgroupKernelSumsTermsOfBothKinds) {
  if (!device.is_cuda()) GTEST_SKIP() << "the CPU has no such kernel";
  constexpr int64_t kRows = 2100;
  constexpr int64_t kColumns = 15'368;
  const auto draw = [&](const Shape& shape, float deviation) {
    return random_normal(shape, deviation).to(DType::kFloat16).to(device);
  };
  const auto in_fp8 = [&](Fp8Tensor which, const Tensor& matrix) {
    Fp8Copies copies({}, which, matrix, matrix.size(1));
    Fp8Rows rows = copies.want(false);
    if_cuda(device, [&](auto cuda) {
      const Fp8Job job{copies.cast(), matrix};
      cast_to_fp8(cuda, {&job, 1});
    });
    return rows;
  };
  const auto term = [&](const Fp8Rows& a, float deviation) {
    const int64_t inner = a.bytes.size(1);
    const Fp8Rows b = in_fp8(Fp8Tensor::kWeight, draw({kColumns, inner}, deviation));
    return GemmTask{.problem = {kRows, kColumns, inner, false, a.format.is_e4m3()},
                    .a = a.bytes,
                    .b = b.bytes,
                    .shape = {kRows, kColumns},
                    .fp8 = Fp8Operands{a, b}};
  };
  const auto adapted = [&](const GemmTask& base, int64_t rank) {
    Gemm problem = base.problem;
    problem.inner = rank;
    const Shape of_b = problem.transpose_b ? Shape{kColumns, rank} : Shape{rank, kColumns};
    return sum_of({problem, draw({kRows, rank}, 1), draw(of_b, 0.2F), base.shape}, base).value();
  };
  const auto blank = [&] { return Tensor::full({kRows, kColumns}, kNan, DType::kFloat16, device); };
  const auto expect_result = [&](const Tensor& actual, const GemmTask& task) {
    const Tensor expected = blank();
    task.compute_in_turn(expected);
    EXPECT_TRUE(is_close(actual, expected, 2 * tolerance_of(Precision::kFp16)));
  };
  const Fp8Rows x = in_fp8(Fp8Tensor::kInput, draw({kRows, 400}, 1));
  const GemmTask gate = adapted(term(x, 0.05F), 16);
  const GemmTask up = adapted(term(x, 0.2F), 24);
  const GemmTask small = term(in_fp8(Fp8Tensor::kGradient, draw({kRows, 144}, 1e-3F)), 100);
  const GemmTask large = term(in_fp8(Fp8Tensor::kGradient, draw({kRows, 272}, 100)), 1e-3F);
  const GemmTask gradient = sum_of(adapted(small, 8), adapted(large, 72)).value();
  if_cuda(device, [&](auto cuda) {
    if (!has_activating_kernel(cuda, gradient, true)) GTEST_SKIP() << "it needs compute capability 9.0";
    for (const TileSchedule schedule :
         {TileSchedule::kPingPong, TileSchedule::kPingPongInPairs, TileSchedule::kCooperative}) {
      const ActivatedGemm unit{up, Op::kSilu, blank(), blank(), {}, blank(), {}, &gate};
      multiply_and_activate(cuda, unit, schedule);
      expect_result(unit.x, gate);
      expect_result(unit.up, up);
      const ActivatedGemm back{gradient, Op::kRelu, blank()};
      multiply_and_activate(cuda, back, schedule);
      expect_result(back.x, gradient);
    }
  });
}

TEST_P(Fp8Ops, ACastWatchesTheInputOfItsActivation) {
  const PrecisionScope fp8({.mode = Precision::kFp8, .every_op = true});
  for (const auto& [rows, value] : {std::pair{2, 8192.0F}, {2, 1.0F}, {130, 8192.0F}, {130, 1.0F}}) {
    const OverflowScope overflows(device);
    const Tensor weight = require_grad(Tensor::full({16, 16}, -1, DType::kFloat32, device));
    linear(silu(linear(Tensor::full({rows, 16}, value, DType::kFloat16, device), weight)), weight).values();
    EXPECT_EQ(overflows.reader()(), value > 1);
  }
}

}  // namespace
}  // namespace mezzo
