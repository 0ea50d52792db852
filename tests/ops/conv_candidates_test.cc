// The tuner may pick any candidate on some GPU, so each is held against the CPU.

#include <cmath>
#include <random>

#include "mezzo/ops/conv/candidates.h"
#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

using ConvKernelsOnGpu = OnGpu;

ConvGeometry geometry(int64_t batch, int64_t side, int64_t in, int64_t out, int64_t filter, int64_t stride) {
  return {batch, {side, filter, stride, filter / 2, 1}, {side + 3, filter, stride, filter / 2, 1}, in, out, 1};
}

enum class Sums : uint8_t { kNone, kPlain, kRelu, kResidual };

struct Problem {
  ConvGeometry geometry;
  Precision precision;
  ConvPass pass;
  Sums sums;

  // The same numbers on either device. `poison` goes into the last element of the tensor that is read.
  ConvTask on(Device device, float poison) const {
    manual_seed(3);
    const DType dtype = storage_type(precision);
    const auto draw = [&](const Shape& shape, float last = 1) {
      std::vector<float> values = random_normal(shape).values();
      values.back() = last;
      return Tensor::from_values(values, shape, dtype, device);
    };
    ConvTask task{pass,
                  geometry,
                  dtype,
                  device,
                  false,
                  draw(geometry.x_shape(), pass == ConvPass::kForward ? poison : 1),
                  draw(geometry.weight_shape()),
                  draw(geometry.y_shape(), poison),
                  sums != Sums::kNone};
    if (pass != ConvPass::kInputGradient || sums == Sums::kNone) return task;
    task.epilogue = {
        task.x, random_normal({kCoefficientRows, geometry.in_channels}).to(device), {}, sums == Sums::kRelu};
    if (sums == Sums::kResidual) {
      task.epilogue.other = draw(geometry.x_shape());
      const Normalization forward{task.x, task.epilogue.coefficients, draw(geometry.x_shape()), {}, true};
      synchronize(device);  // as no statistics come first
      task.epilogue.mask = dispatch(device, [&](auto backend) { return normalize(backend, forward); }).mask;
    }
    return task;
  }
};

std::vector<float> totals_of(const Tensor& partial_sums) {
  const std::vector<float> parts = partial_sums.values();
  std::vector<float> totals(2 * partial_sums.size(2));
  for (size_t i = 0; i < parts.size(); ++i) totals[i % totals.size()] += parts[i];
  return totals;
}

int64_t count_not_finite(const std::vector<float>& values) {
  return std::ranges::count_if(values, [](float value) { return !std::isfinite(value); });
}

// A gradient that is not stored is gated by the pass that reads it.
Tensor gated(const WithSums& result, const ConvTask& task) {
  if (!task.epilogue.relu_from_x) return result.values;
  BackwardEpilogue epilogue{task.epilogue.x.to(Device::cpu()), task.epilogue.coefficients.to(Device::cpu()), {}, true};
  epilogue.other = Tensor::zeros(epilogue.x.shape(), task.dtype);
  return run_backward_epilogue(Cpu{}, result.values.to(Device::cpu()), epilogue).values;
}

ConvCandidates candidates_for(const ConvTask& task, size_t cudnn_plans) {
  ConvCandidates candidates;
  if_cuda(task.device, [&](auto cuda) {
    candidates = own_candidates(cuda, task);
    std::ranges::move(patch_candidates(cuda, task), std::back_inserter(candidates));
    std::ranges::move(cudnn_candidates(cuda, task, cudnn_plans), std::back_inserter(candidates));
    if (task.with_sums)
      candidates.push_back({"two kernels", [=](const ConvTask& of) { return convolve_then_sum(cuda, of); }});
  });
  return candidates;
}

void check_candidates(const Problem& problem, Device device) {
  SCOPED_TRACE(testing::Message() << "pass " << static_cast<int>(problem.pass) << ", sums "
                                  << static_cast<int>(problem.sums));
  const ConvTask task = problem.on(device, 1);
  const ConvTask on_cpu = problem.on(Device::cpu(), 1);
  const WithSums expected = convolve(Cpu{}, on_cpu);
  const ConvTask poisoned[] = {problem.on(device, kNan), problem.on(device, kInf)};
  const bool poison_is_read = count_not_finite(convolve(Cpu{}, problem.on(Device::cpu(), kNan)).values.values()) > 0;

  const ConvCandidates candidates = candidates_for(task, 2);
  ASSERT_FALSE(candidates.empty());
  const double tolerance = tolerance_of(problem.precision);
  for (const ConvCandidate& candidate : candidates) {
    SCOPED_TRACE(candidate.name);
    const WithSums actual = candidate.run(task);
    EXPECT_TRUE(is_close(gated(actual, task), gated(expected, on_cpu), tolerance));
    if (task.with_sums) {
      EXPECT_TRUE(is_close_overall(totals_of(actual.partial_sums), totals_of(expected.partial_sums), tolerance));
    }
    for (const ConvTask& bad : poisoned) {
      const WithSums result = candidate.run(bad);
      EXPECT_TRUE(!poison_is_read ||
                  count_not_finite(task.with_sums ? totals_of(result.partial_sums) : result.values.values()) > 0);
    }
  }
}

void check_every_pass(const ConvGeometry& shape, Precision precision, Device device) {
  if (!supports(device, precision)) precision = Precision::kFp16;
  SCOPED_TRACE(testing::PrintToString(std::pair(shape.x_shape(), shape.weight_shape())));
  check_candidates({shape, precision, ConvPass::kWeightGradient, Sums::kNone}, device);
  for (const Sums sums : {Sums::kNone, Sums::kPlain})
    check_candidates({shape, precision, ConvPass::kForward, sums}, device);
  for (const Sums sums : {Sums::kNone, Sums::kPlain, Sums::kRelu, Sums::kResidual}) {
    check_candidates({shape, precision, ConvPass::kInputGradient, sums}, device);
  }
}

TEST_F(ConvKernelsOnGpu, Stem) { check_every_pass(geometry(3, 18, 4, 64, 7, 2), Precision::kFp16, device); }
TEST_F(ConvKernelsOnGpu, SmallStem) { check_every_pass(geometry(9, 70, 4, 128, 3, 1), Precision::kBf16, device); }
TEST_F(ConvKernelsOnGpu, ThreeByThree) { check_every_pass(geometry(3, 9, 40, 56, 3, 1), Precision::kFp16, device); }
TEST_F(ConvKernelsOnGpu, Strided) { check_every_pass(geometry(2, 10, 16, 24, 3, 2), Precision::kBf16, device); }
TEST_F(ConvKernelsOnGpu, StridedOverEvenSides) {
  check_every_pass({3, {10, 3, 2, 1, 1}, {14, 3, 2, 1, 1}, 32, 64, 1}, Precision::kFp16, device);
  check_every_pass({5, {40, 3, 2, 1, 1}, {256, 3, 2, 1, 1}, 32, 32, 1}, Precision::kBf16, device);
}
TEST_F(ConvKernelsOnGpu, StridedWithOtherFilters) {
  check_every_pass({3, {9, 5, 2, 2, 1}, {12, 4, 2, 0, 1}, 24, 8, 1}, Precision::kFp16, device);
  check_every_pass({3, {7, 3, 2, 0, 1}, {6, 3, 1, 1, 1}, 16, 16, 1}, Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, Pointwise) { check_every_pass(geometry(5, 7, 136, 64, 1, 1), Precision::kBf16, device); }
TEST_F(ConvKernelsOnGpu, StridedPointwise) { check_every_pass(geometry(2, 8, 8, 72, 1, 2), Precision::kFp16, device); }
TEST_F(ConvKernelsOnGpu, WideThreeByThree) {
  check_every_pass(geometry(3, 10, 64, 128, 3, 1), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, WidePointwise) { check_every_pass(geometry(3, 7, 384, 128, 1, 1), Precision::kBf16, device); }
TEST_F(ConvKernelsOnGpu, MoreTilesThanGroups) {
  check_every_pass(geometry(9, 22, 1024, 64, 1, 1), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, DeepThreeByThree) {
  check_every_pass(geometry(7, 9, 128, 192, 3, 1), Precision::kBf16, device);
}
TEST_F(ConvKernelsOnGpu, DeepAndStrided) {
  for (const int64_t filter : {1, 3}) check_every_pass(geometry(5, 14, 64, 136, filter, 2), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, StridedOverWholeSquares) {
  for (const auto [filter, padding] : {std::pair{3, 1}, {2, 0}, {4, 1}, {3, 0}}) {
    const ConvGeometry shape{9, {16, filter, 2, padding, 1}, {20, filter, 2, padding, 1}, 72, 128, 1};
    check_every_pass(shape, Precision::kFp16, device);
  }
}
TEST_F(ConvKernelsOnGpu, Dilated) {
  check_every_pass({5, {14, 3, 1, 1, 2}, {20, 3, 1, 1, 2}, 64, 64, 1}, Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, NarrowThreeByThree) {
  check_every_pass(geometry(40, 13, 32, 96, 3, 1), Precision::kBf16, device);
  check_every_pass(geometry(70, 45, 16, 16, 3, 1), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, NarrowWithChannelsLeftOver) {
  check_every_pass(geometry(3, 5, 32, 40, 3, 1), Precision::kFp16, device);
  check_every_pass(geometry(1, 2, 24, 16, 3, 1), Precision::kBf16, device);
  check_every_pass({2, {3, 3, 1, 1, 1}, {256, 3, 1, 1, 1}, 16, 32, 1}, Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, ChannelsThatFillNoWholeTile) {
  check_every_pass(geometry(5, 13, 24, 64, 3, 1), Precision::kFp16, device);
  check_every_pass(geometry(3, 7, 8, 104, 3, 1), Precision::kBf16, device);
  check_every_pass(geometry(3, 6, 88, 72, 3, 1), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, RowsLongerThanATile) {
  for (const int64_t width : {255, 256})
    check_every_pass({1, {3, 3, 1, 1, 1}, {width, 3, 1, 1, 1}, 8, 40, 1}, Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, ManyBandsForEachBlock) {
  for (const int64_t in : {24, 64})
    check_candidates({geometry(70, 53, in, 64, 3, 1), Precision::kFp16, ConvPass::kWeightGradient}, device);
}
TEST_F(ConvKernelsOnGpu, ManyTilesForEachBlock) {
  for (const int64_t in : {64, 448}) check_every_pass(geometry(6, 30, in, 1096, 1, 1), Precision::kFp16, device);
}
TEST_F(ConvKernelsOnGpu, MorePixelsThanOneWave) {
  check_every_pass(geometry(16, 80, 8, 8, 3, 1), Precision::kFp16, device);
}

// Every product is 65536 or -65536, too large for FP16. They cancel between filter rows, and between halves of the
// batch.
ConvTask cancelling_task(const ConvGeometry& shape, ConvPass pass, Device device) {
  const auto with_signs = [&](const Shape& of, const std::function<int(int64_t)>& sign) {
    std::vector<float> values(of[0] * of[1] * of[2] * of[3]);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(256 * sign(i / (of[2] * of[3])));
    return Tensor::from_values(values, of, DType::kFloat16, device);
  };
  const int64_t filter = shape.rows.filter;
  const int64_t half = shape.batch / 2 * shape.rows.out_length();
  return {pass,
          shape,
          DType::kFloat16,
          device,
          false,
          with_signs(shape.x_shape(), [](int64_t) { return 1; }),
          with_signs(shape.weight_shape(),
                     [&](int64_t row) { return int{row % filter == 0} - int{row % filter == filter - 1}; }),
          with_signs(shape.y_shape(), [&](int64_t row) { return row < half ? 1 : -1; })};
}

TEST_F(ConvKernelsOnGpu, AddUpInFp32AndIgnoreTheOldOutput) {
  for (const ConvGeometry& shape :
       {geometry(4, 18, 4, 64, 7, 2), geometry(4, 10, 64, 128, 3, 1), geometry(16, 24, 16, 24, 3, 1)}) {
    for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
      const ConvTask task = cancelling_task(shape, pass, device);
      const std::vector<float> expected = convolve(Cpu{}, cancelling_task(shape, pass, Device::cpu())).values.values();
      for (const ConvCandidate& candidate : candidates_for(task, 12)) {
        task.new_result().values.fill(kNan);  // the allocator hands this memory out next
        EXPECT_TRUE(candidate.run(task).values.values() == expected)
            << candidate.name << ", pass " << static_cast<int>(pass) << ", " << shape.in_channels << " channels";
      }
    }
  }
}

// Winograd's and Fourier's transforms would, and cuDNN suggests them for FP32.
TEST_F(ConvKernelsOnGpu, NoneSpreadsANanBeyondItsPatch) {
  for (const ConvGeometry& shape : {geometry(8, 29, 64, 64, 3, 1), geometry(16, 13, 32, 32, 5, 1)}) {
    const Problem problem{shape, Precision::kFp32, ConvPass::kForward, Sums::kNone};
    const int64_t expected = count_not_finite(convolve(Cpu{}, problem.on(Device::cpu(), kNan)).values.values());
    const ConvTask task = problem.on(device, kNan);
    for (const ConvCandidate& candidate : candidates_for(task, 12))
      EXPECT_EQ(count_not_finite(candidate.run(task).values.values()), expected) << candidate.name;
  }
}

TEST_F(ConvKernelsOnGpu, OursLeaveWhatOverflowsTheirOffsetsToCudnn) {
  for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
    for (const bool with_sums : {false, true}) {
      const ConvTask task{.pass = pass,
                          .geometry = geometry(2048, 128, 64, 64, 1, 1),
                          .dtype = DType::kFloat16,
                          .device = device,
                          .with_sums = with_sums};
      if_cuda(device, [&](auto cuda) { EXPECT_TRUE(own_candidates(cuda, task).empty()); });
    }
  }
}

TEST_F(ConvKernelsOnGpu, DeterministicOnesRepeatEveryBit) {
  const ExecutionScope execution({.deterministic = true});
  for (const ConvGeometry& shape : {geometry(4, 3, 32, 64, 3, 2), geometry(4, 6, 4, 16, 3, 1),
                                    geometry(4, 6, 16, 32, 1, 2), geometry(64, 16, 16, 16, 3, 1)}) {
    for (const Precision precision : supported(device)) {
      for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
        ConvTask task = Problem{shape, precision, pass, Sums::kNone}.on(device, 1);
        task.tf32 = precision == Precision::kTf32;
        if_cuda(device, [&](auto cuda) {
          for (const ConvCandidate& candidate : cudnn_candidates(cuda, task, 2)) {
            const std::vector<float> first = candidate.run(task).values.values();
            int changed = 0;
            for (int run = 0; run < 10; ++run) changed += candidate.run(task).values.values() == first ? 0 : 1;
            EXPECT_EQ(changed, 0) << candidate.name << ", " << name_of(precision) << ", pass " << static_cast<int>(pass)
                                  << ", " << testing::PrintToString(shape.x_shape());
          }
        });
      }
    }
  }
}

TEST_F(ConvKernelsOnGpu, DepthwiseAndPatches) {
  const ConvGeometry all[] = {
      {3, {9, 7, 1, 3, 1}, {17, 7, 1, 3, 1}, 40, 40, 40},  {2, {2, 7, 1, 3, 1}, {1, 7, 1, 3, 1}, 8, 8, 8},
      {5, {8, 5, 1, 4, 1}, {7, 5, 1, 0, 1}, 96, 96, 96},   {1, {6, 3, 1, 0, 1}, {15, 3, 1, 1, 1}, 3, 3, 3},
      {3, {40, 3, 2, 1, 1}, {32, 3, 2, 1, 1}, 72, 72, 72}, {2, {61, 7, 2, 3, 1}, {18, 7, 2, 2, 1}, 24, 48, 24},
      {2, {8, 4, 4, 0, 1}, {6, 2, 2, 0, 1}, 4, 16, 1}};
  for (const ConvGeometry& of : all) {
    for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
      if_cuda(device, [&](auto cuda) {
        const ConvTask task = Problem{of, Precision::kFp16, pass}.on(device, 1);
        EXPECT_EQ((of.groups > 1 ? depthwise_candidates(cuda, task) : patch_candidates(cuda, task)).size(), 1);
      });
      for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16}))
        check_candidates({of, precision, pass}, device);
    }
  }
}

TEST_F(ConvKernelsOnGpu, DepthwiseOfRandomSizes) {
  std::mt19937 random(5);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  for (int i = 0; i < 160; ++i) {
    const int64_t side = 1 + i % 4 * 2;
    const int64_t stride = 1 + i / 4 % 2;
    const auto axis = [&](int64_t longest) { return ConvAxis{side + below(longest), side, stride, below(side), 1}; };
    const int64_t channels = 2 + below(80);
    const ConvGeometry of{1 + below(3), axis(70), axis(30), channels, channels * (1 + i / 8 % 2), channels};
    for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
      const Problem problem{of, Precision::kFp16, pass};
      const ConvTask task = problem.on(device, 1);
      if_cuda(device, [&](auto cuda) {
        EXPECT_TRUE(is_close(depthwise_candidates(cuda, task).at(0).run(task).values,
                             convolve(Cpu{}, problem.on(Device::cpu(), 1)).values, tolerance_of(Precision::kFp16)))
            << "case " << i << ", pass " << static_cast<int>(pass);
      });
    }
  }
}

TEST_F(ConvKernelsOnGpu, Fp32HasAllItsBits) {
  for (const ConvPass pass : {ConvPass::kForward, ConvPass::kInputGradient, ConvPass::kWeightGradient}) {
    const Problem problem{geometry(8, 12, 64, 64, 3, 1), Precision::kFp32, pass, Sums::kNone};
    const Tensor expected = convolve(Cpu{}, problem.on(Device::cpu(), 1)).values;
    const ConvTask task = problem.on(device, 1);
    for (const ConvCandidate& candidate : candidates_for(task, 12))
      EXPECT_TRUE(is_close(candidate.run(task).values, expected, tolerance_of(Precision::kFp32))) << candidate.name;
  }
}

// A plan's trial would find no overflow here.
TEST_F(ConvKernelsOnGpu, AFilterThatMeetsOnlyPaddingGivesZeros) {
  const ExecutionScope execution({.conv_kernels = ConvKernels::kCudnn});
  const Tensor one = Tensor::full({1, 1, 1, 8}, 1, DType::kFloat32, device);
  EXPECT_TRUE(has_values(conv2d(one, one, {.stride = 3, .padding = 1}), {0}));
}

TEST_F(ConvKernelsOnGpu, APlanThatIsFirstMetInARecordingHasItsTrial) {
  const ExecutionScope execution({.conv_kernels = ConvKernels::kCudnn});
  const Tensor x = Tensor::full({1, 1, 13, 40}, 256, DType::kFloat16, device);
  const Tensor weight = Tensor::full({24, 1, 1, 40}, -256, DType::kFloat16, device);
  const Tensor y = Tensor::zeros({1, 1, 13, 24}, DType::kFloat16, device);
  int calls = 0;
  CapturedStep step(device, [&] { y.copy_from(++calls == 1 ? y : conv2d(x, weight)); });
  for (int i = 0; i < 3; ++i) step();
  EXPECT_TRUE(has_values(y, std::vector(y.numel(), -kInf)));
}

}  // namespace

}  // namespace mezzo
