#include "mezzo/tests/support/compare.h"

namespace mezzo {
namespace {

struct Published {
  const char* gpu;
  int sm_count;
  double fp32, fp16_tensor, with_fp32_sums, int8, fp8, gb_s;  // 0 where none is at hand
};

TEST(Peaks, MatchThePublishedOnes) {
  constexpr Published kCards[] = {{"v100", 80, 15.7, 125, 125, 0, 0, 900},
                                  {"a100-40gb", 108, 19.5, 312, 312, 624, 0, 1555},
                                  {"A100 80GB", 108, 19.5, 312, 312, 624, 0, 2039},
                                  {"H100", 132, 67, 989, 989, 1979, 1979, 3350},
                                  {"h200", 132, 67, 989, 989, 1979, 1979, 4800},
                                  {"RTX 3090", 82, 35.6, 142, 71, 285, 0, 936},
                                  {"rtx4090", 128, 82.6, 330, 165, 0, 0, 1008},
                                  {"rtx5090", 170, 104, 419, 210, 0, 0, 1790},
                                  {"b200", 148, 75, 2250, 2250, 4500, 4500, 8000},
                                  {"t4", 40, 8.1, 65, 65, 130, 0, 320},
                                  {"a10g", 80, 35, 0, 70, 0, 0, 600},
                                  {"gtx1080", 20, 8.9, 0, 0, 0, 0, 320}};
  EXPECT_EQ(std::size(kCards), known_gpus().size());
  for (const Published& card : kCards) {
    const Gpu gpu = find_gpu(card.gpu);
    EXPECT_EQ(gpu.sm_count, card.sm_count);
    for (const auto& [actual, expected] :
         {std::pair{gpu.peak_tflops(Math::kFp32, Unit::kCudaCores), card.fp32},
          {gpu.peak_tflops(Math::kFp16, Unit::kTensorCores), card.fp16_tensor},
          {gpu.peak_tflops(Math::kFp16, Unit::kTensorCoresFp32Sums), card.with_fp32_sums},
          {gpu.peak_tflops(Math::kInt8, Unit::kTensorCores), card.int8},
          {gpu.peak_tflops(Math::kFp8, Unit::kTensorCores), card.fp8},
          {gpu.bandwidth_gb_s(), card.gb_s}}) {
      EXPECT_TRUE(expected == 0 || std::abs(actual / expected - 1) <= 0.02)
          << card.gpu << ": " << actual << ", not " << expected;
    }
  }
}

TEST(Peaks, RidgePointsAndSparsity) {
  const Gpu a100 = find_gpu("a100-80gb");
  EXPECT_NEAR(a100.ridge_flop_per_byte(Math::kFp32, Unit::kCudaCores), 9.6, 0.1);
  EXPECT_NEAR(a100.ridge_flop_per_byte(Math::kFp16, Unit::kTensorCores), 153, 1);
  EXPECT_NEAR(find_gpu("h100").ridge_flop_per_byte(Math::kFp16, Unit::kTensorCores), 295, 1);
  EXPECT_NEAR(a100.peak_tflops(Math::kInt4, Unit::kSparseTensorCores), 2496, 3);
  EXPECT_EQ(find_gpu("t4").peak_tflops(Math::kFp16, Unit::kSparseTensorCores), 0);
  EXPECT_EQ(find_gpu("gtx1080").peak_tflops(Math::kFp16, Unit::kTensorCores), 0);
}

TEST(Capabilities, WhatIsUnknownOrLackingIsSaidToBe) {
  const Gpu future{"A future card", 150, 200, 2};
  EXPECT_EQ(future.architecture(), "");
  EXPECT_EQ(future.peak_tflops(Math::kFp32, Unit::kCudaCores), 0);
  EXPECT_TRUE(refuses([] { find_gpu("a100"); }, {"'a100'", "a100-40gb", "a100-80gb"}));
  EXPECT_TRUE(refuses([] { require_precision(find_gpu("t4"), Precision::kBf16); }, {"bf16", "8.0", "T4", "7.5"}));
  EXPECT_TRUE(refuses([] { require_precision(find_gpu("rtx3090"), Precision::kFp8); }, {"fp8", "8.9", "3090", "8.6"}));
  EXPECT_NO_THROW(require_precision(find_gpu("rtx4090"), Precision::kFp8));
  EXPECT_NO_THROW(require_precision(find_gpu("rtx3090"), Precision::kTf32));

  constexpr std::array kBuilt = {80, 90};
  for (const int capability : {80, 86, 90, 120}) EXPECT_EQ(why_not_supported(capability, kBuilt), "");
  EXPECT_TRUE(why_not_supported(75, kBuilt).ends_with("build with ARCH=75"));
  EXPECT_TRUE(why_not_supported(70, kBuilt).ends_with("needs 7.5"));
}

TEST(Peaks, KnowTheCardsThatDifferFromTheirArchitecture) {
  for (const char* name : {"NVIDIA T600", "Quadro T1000", "Quadro T2000 with Max-Q Design", "NVIDIA GeForce MX450"})
    EXPECT_FALSE((Gpu{name, 75}.has_tensor_cores(Math::kFp16))) << name;
  EXPECT_TRUE((Gpu{"Tesla T4", 75}.has_tensor_cores(Math::kFp16)));
}

}  // namespace
}  // namespace mezzo
