#include "mezzo/ops/matmul/routes.h"
#include "mezzo/tests/support/op_check.h"

namespace mezzo {
namespace {

using enum GemmRoute;
using Routes = std::vector<GemmRoute>;

Routes routes(const std::string& gpu, const Gemm& problem, DType dtype = DType::kFloat16,
              MatmulUnit unit = MatmulUnit::kFastest) {
  return routes_for(find_gpu(gpu), problem, dtype, unit).worth_timing;
}

constexpr Gemm kLarge{4096, 4096, 4096};
constexpr Gemm kTf32{4096, 4096, 4096, false, false, true};
constexpr Gemm kUnaligned{4096, 4095, 4096};

TEST(MatmulRoutes, FollowTheShapeOnEveryCardWithTensorCores) {
  for (const auto& [key, gpu] : known_gpus()) {
    if (key == "gtx1080") continue;
    const std::string name(key);
    SCOPED_TRACE(name);
    EXPECT_EQ(routes(name, kLarge), Routes{kLibrary});
    EXPECT_EQ(routes(name, {4095, 4096, 4096}), Routes{kLibrary});  // the number of rows does not matter
    EXPECT_EQ(routes(name, kUnaligned), (Routes{kPaddedLibrary, kLibrary}));
    EXPECT_EQ(routes(name, kUnaligned, DType::kFloat32), Routes{kLibrary});
    EXPECT_EQ(routes(name, {128, 10, 64}), (Routes{kLibrary, kTiles}));
    EXPECT_EQ(routes(name, {8, 4096, 4096}), (Routes{kLibrary, kTiles}));
    EXPECT_EQ(routes(name, {1, 4096, 4096}), (Routes{kVector, kLibrary}));
    EXPECT_EQ(routes(name, kLarge, DType::kBFloat16), Routes{gpu.capability >= 80 ? kLibrary : kTiles});
    EXPECT_EQ(routes(name, kTf32, DType::kFloat32), Routes{gpu.capability >= 80 ? kLibrary : kTiles});
  }
}

TEST(MatmulRoutes, WithoutTensorCoresFp16IsStoredAndFp32Computed) {
  EXPECT_EQ(routes("gtx1080", kUnaligned), Routes{kTiles});
  EXPECT_EQ(routes("gtx1080", {4096, 1, 4096}), Routes{kVector});
  EXPECT_EQ(routes_for({"NVIDIA GeForce GTX 1660", 75}, kLarge, DType::kFloat16, MatmulUnit::kFastest).worth_timing,
            Routes{kTiles});
  EXPECT_EQ(routes_for({"A future card", 150}, kLarge, DType::kFloat16, MatmulUnit::kFastest).worth_timing,
            Routes{kLibrary});
}

TEST(MatmulRoutes, CanBeForced) {
  EXPECT_EQ(routes("h100", kLarge, DType::kFloat16, MatmulUnit::kCudaCores), Routes{kTiles});
  EXPECT_EQ(routes("h100", {1, 64, 64}, DType::kFloat16, MatmulUnit::kTensorCores), Routes{kPaddedLibrary});
  EXPECT_TRUE(
      refuses([] { routes("gtx1080", kLarge, DType::kFloat16, MatmulUnit::kTensorCores); }, {"GTX 1080", "fp16"}));
  EXPECT_TRUE(refuses([] { routes("t4", kLarge, DType::kBFloat16, MatmulUnit::kTensorCores); }, {"T4", "bf16"}));
}

using MatmulRoutesOnGpu = OnGpu;

void check_routes(const Gemm& problem, const Tensor& a, const Tensor& b, double tolerance, Device device) {
  const Shape shape{problem.batch, problem.rows, problem.columns};
  const Tensor expected = run_gemm(problem, a, b, shape);
  for (const GemmRoute route : {kVector, kTiles, kLibrary, kPaddedLibrary}) {
    if (route == kVector && (std::min(problem.rows, problem.columns) > 1 || problem.batch > 1)) continue;
    const Tensor out = Tensor::full(shape, kNan, a.dtype(), device);
    if_cuda(device, [&](auto cuda) { multiply_by(cuda, route, problem, a.to(device), b.to(device), out); });
    EXPECT_TRUE(tolerance == 0 ? has_values(out, expected.values()) : is_close(out, expected, tolerance))
        << name_of(route) << ", " << name_of(a.dtype()) << testing::PrintToString(shape) << " over " << problem.inner
        << ", transposes " << problem.transpose_a << problem.transpose_b;
  }
}

TEST_F(MatmulRoutesOnGpu, EachMatchesTheCpu) {
  const std::array<int64_t, 4> sizes[] = {{1, 1, 1, 1},     {1, 300, 2056, 1},   {1, 4104, 72, 1},
                                          {77, 1, 131, 1},  {1, 1, 5001, 1},     {65, 67, 19, 3},
                                          {72, 136, 40, 2}, {1540, 1412, 20, 1}, {1541, 1411, 9, 1}};
  for (const auto& [rows, columns, inner, batch] : sizes) {
    for (const Precision precision : {Precision::kFp32, Precision::kFp16, Precision::kBf16}) {
      const Tensor a = random_normal({batch * rows * inner}).to(storage_type(precision));
      const Tensor b = random_normal({batch * inner * columns}).to(a.dtype());
      for (int way = 0; way < 3; ++way)
        check_routes({rows, columns, inner, way == 1, way == 2, false, batch}, a, b, tolerance_of(precision), device);
    }
  }
}

// The first half of each sum is far beyond FP16, and the second takes it back.
TEST_F(MatmulRoutesOnGpu, EachAddsUpInFp32) {
  constexpr int64_t kInner = 4096;
  const Tensor signs = concatenate(
      {Tensor::full({kInner / 2}, 256, DType::kFloat16), Tensor::full({kInner / 2}, -256, DType::kFloat16)}, 0);
  const Tensor matrix = Tensor::full({kInner, 24}, 256, DType::kFloat16);
  for (const bool transposed : {false, true})
    check_routes({1, 24, kInner, false, transposed}, signs, matrix, 0, device);
}

// cuBLAS splits a long sum with a small result among blocks, each of whose shares overflows FP16 here.
TEST_F(MatmulRoutesOnGpu, SplitSumsAreJoinedInFp32) {
  for (const int64_t side : {17, 32, 100, 128, 256, 512}) {
    for (const int64_t inner : {2048, 32'768}) {
      const auto filled = [&](int64_t rows, float value) {
        return Tensor::full({rows, side}, value, DType::kFloat16, device);
      };
      const Tensor signs = concatenate({filled(inner / 2, 256), filled(inner / 2, -256)}, 0);
      const Tensor plain = filled(inner, 256);
      const Tensor turned = transpose(signs, 0, 1);
      for (const Tensor& product : {batched_gemm(signs, plain, {.a = true}, false), matmul(turned, plain),
                                    linear(turned, transpose(plain, 0, 1))})
        EXPECT_EQ(sum(abs(product)).item(), 0) << side << " by " << inner;
    }
  }
}

}  // namespace
}  // namespace mezzo
