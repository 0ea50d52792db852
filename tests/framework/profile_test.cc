#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "mezzo/framework/profile/timeline.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

MEZZO_DEVICE_SUITE(Profiling);

class Marked : public Module {
  Tensor forward(const Tensor& x) override { return head_(global_avg_pool(relu(norm_(conv_(x))))); }

  Module& conv_ = add("<b>conv", Conv2d(8, 16, 3, {.bias = false}));
  Module& norm_ = add("norm", BatchNorm(16));
  Module& head_ = add("head", Linear(16, 8, {.bias = false}));
};

TEST_P(Profiling, CountsEachLayersWorkAndLosesNoKernel) {
  Marked model;
  model.to(device);
  Sgd optimizer(model);
  const Tensor x = random_normal({4, 12, 12, 8}).to(DType::kFloat16).to(device);
  const Profile profile = profile_step(device, [&] {
    optimizer.backward(mean(model(x)));
    optimizer.step();
  });

  std::map<std::string, ProfileRow> rows;
  double total = 0;
  for (const ProfileRow& row : profile.rows) {
    rows[row.name()] = row;
    total += row.time;
  }
  EXPECT_NEAR(total, profile.kernel_time, 1e-6 * total);
  for (const char* name : {"<b>conv conv2d", "<b>conv conv2d backward", "norm batch_norm", "norm batch_norm backward",
                           "head linear", "optimizer"})
    EXPECT_TRUE(rows.contains(name)) << name;
  EXPECT_FALSE(rows.contains("other"));
  EXPECT_EQ(rows["<b>conv conv2d"].flops, 2 * 4 * 10 * 10 * 16 * 72);
  EXPECT_EQ(rows["head linear backward"].flops, 2 * 2 * 4 * 16 * 8);
  EXPECT_EQ(rows["head linear"].bytes, 2 * (4 * 16 + 16 * 8) + 2 * 4 * 8);
  EXPECT_EQ(rows["<b>conv conv2d"].why.empty(), !device.is_cuda());

  const std::string page = profile_page(profile, "<i>");
  EXPECT_THAT(page, testing::AllOf(HasSubstr("&#60;b&#62;conv"), HasSubstr("<svg"), Not(HasSubstr("<b>conv")),
                                   Not(HasSubstr("<i>")), Not(HasSubstr("nan"))));
  EXPECT_EQ(nlohmann::json::parse(profile_trace(profile))["traceEvents"].size(), profile.timeline.size() + 1);
}

TEST(Timeline, AReplayTakesItsRowsFromThePlainRunAndSharesOverlaps) {
  const std::vector<TracedKernel> eager = {{"a", "a", 0, 1, 7, 0}, {"b", "b", 1, 2, 9, 1}, {"a", "a", 2, 3, 7, 2}};
  // The second `a` starts early and waits; `b` runs beside it.
  const std::vector<TracedKernel> replay = {
      {"a", "a", 100, 110}, {"a", "a", 105, 130}, {"b", "b", 120, 140}, {"c", "c", 150, 151}};
  const std::vector<KernelSpan> spans = match_replay(eager, replay, 3);
  std::vector<size_t> rows(spans.size());
  std::ranges::transform(spans, rows.begin(), &KernelSpan::row);
  EXPECT_EQ(rows, (std::vector<size_t>{0, 2, 1, 3}));
  EXPECT_EQ(shares_of_time(spans), (std::vector<double>{10, 15, 15, 1}));
}

TEST(ProfileAdvice, IsRankedByTheTimeAtStake) {
  const Gpu gpu = find_gpu("h100");
  const auto product = [](const std::string& layer, double time, Math math, const std::string& misaligned) {
    return ProfileRow{.layer = layer,
                      .op = "linear",
                      .time = time,
                      .kernels = 1,
                      .is_gemm = true,
                      .math = math,
                      .tensor_cores = math != Math::kFp32,
                      .misaligned = misaligned,
                      .arithmetic_floor = 50};
  };
  const Profile profile{.rows = {{.layer = "stem", .op = "pad", .time = 20},
                                 product("odd", 150, Math::kFp16, "1001"),
                                 product("wide", 900, Math::kFp32, "")}};
  const std::vector<Advice> advice = advise(profile, &gpu);
  ASSERT_EQ(advice.size(), 3);
  EXPECT_THAT(advice[0].text, testing::AllOf(HasSubstr("fp32"), HasSubstr("wide linear")));
  EXPECT_THAT(advice[1].text, testing::AllOf(HasSubstr("1001"), HasSubstr("multiples of 8")));
  EXPECT_EQ(advice[1].time_at_stake, 100);
  EXPECT_THAT(advice[2].text, HasSubstr("stem pad"));
}

}  // namespace
}  // namespace mezzo
