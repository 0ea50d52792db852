#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

TEST(DeviceCommand, DescribesACardThatIsNotThere) {
  const nlohmann::json card = invoke({"device", "--gpu", "a100-80gb", "--json"}).last_json();
  EXPECT_EQ(card["sm_count"], 108);
  EXPECT_NEAR(card["bandwidth_gb_s"], 2039, 1);
  for (const auto& [key, peak] : {std::pair{"fp32", 19.5},
                                  {"fp16", 78},
                                  {"fp16_tensor", 312},
                                  {"tf32_tensor", 156},
                                  {"int8_tensor", 624},
                                  {"int1_tensor", 4992}}) {
    EXPECT_NEAR(card["peak_tflops"].at(key), peak, peak / 100) << key;
    EXPECT_NEAR(card["ridge_flop_per_byte"].at(key), peak / 2.039, peak / 100) << key;
  }
  EXPECT_THAT(invoke({"device", "--gpu", "gtx1080"}).out,
              testing::AllOf(HasSubstr("20 SMs at 1.733 GHz"), HasSubstr("Recommended: fp32"), HasSubstr("needs 7.5")));
  EXPECT_THAT(invoke({"device", "--gpu", "all"}).out, testing::AllOf(HasSubstr("B200"), HasSubstr("T4")));
  EXPECT_EQ(std::ranges::count(invoke({"device", "--gpu", "t4,h100", "--json"}).out, '\n'), 2);
  const Invocation unknown = invoke({"device", "--gpu", "voodoo2"});
  EXPECT_EQ(unknown.code, 2);
  EXPECT_THAT(unknown.err, HasSubstr("rtx3090"));
}

MEZZO_DEVICE_SUITE(HardwareCommand);

TEST_P(HardwareCommand, DeviceDescribesThisOne) {
  const nlohmann::json card = invoke({"device", "--device", device.name(), "--json"}).last_json();
  EXPECT_EQ(card["name"], device.is_cuda() ? device.description() : "cpu");
  EXPECT_EQ(card["sm_count"] > 0, device.is_cuda());
}

TEST_P(HardwareCommand, ProfileWritesItsRowsPageAndTrace) {
  const ScratchFolder folder;
  const Invocation run =
      invoke({"profile", "--model", "resnet8", "--batch-size", "4", "--image-size", "8", "--deterministic", "--json",
              "--device", device.name(), "--html", folder.path("p.html"), "--trace", folder.path("p.json"),
              "--matmul-unit", "cuda-cores"});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr(R"("layer":"layer2.0.conv1","op":"conv2d","pass":"backward")"));
  EXPECT_EQ(run.out.find("CUDA cores were asked for") != std::string::npos, device.is_cuda());
  EXPECT_FALSE(run.last_json()["advice"].empty());
  EXPECT_THAT(folder.read("p.html"), HasSubstr("<svg"));
  EXPECT_GT(nlohmann::json::parse(folder.read("p.json"))["traceEvents"].size(), 20);
}

TEST(PlanCommand, ListsKernelsForAGpuThatIsNotThere) {
  const Invocation run = invoke({"profile", "--plan", "--gpu", "a100-80gb", "--model", "resnet8", "--json"});
  if (!kWithCuda) {
    EXPECT_EQ(run.code, 2);
    EXPECT_THAT(run.err, HasSubstr("CUDA"));
    return;
  }
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr(R"("event":"row","layer":"layer2.0.conv1","pass":"backward","ops":[)"));
  EXPECT_EQ(run.last_json()["kernels"], std::ranges::count(run.out, '\n') - 1);
  EXPECT_THAT(run.last_json()["gpu"].get<std::string>(), HasSubstr("A100"));
  EXPECT_EQ(invoke({"profile", "--plan", "--gpu", "abacus"}).code, 2);
  EXPECT_EQ(invoke({"profile", "--plan", "--html", "page.html"}).code, 2);
}

TEST_P(HardwareCommand, TheSweepsStopAtTheGivenSize) {
  for (const std::string bench : {"gemm", "gemv"}) {
    const Invocation run = invoke({"bench", bench, "--max-size", "32", "--json", "--device", device.name()});
    ASSERT_EQ(run.code, 0) << run.err;
    EXPECT_THAT(run.out, testing::AllOf(HasSubstr(R"("size":16,)"), HasSubstr(R"("size":32,)"),
                                        Not(HasSubstr(R"("size":64,)"))));
    EXPECT_TRUE(run.last_json().contains("event"));
  }
}

}  // namespace
}  // namespace mezzo
