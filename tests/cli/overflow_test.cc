#include "invoke.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

MEZZO_DEVICE_SUITE(OverflowCommand);

TEST_P(OverflowCommand, AnInjectedFaultIsSkippedAndExplained) {
  const Invocation run = train_briefly({"--device", device.name(), "--max-steps", "40", "--loss-scale", "64",
                                        "--inject", "inf:conv1:3", "--inject", "nan:fc:30-31"});
  ASSERT_EQ(run.code, 0) << run.err;
  EXPECT_EQ(run.last_json()["steps"], 40);
  EXPECT_EQ(run.last_json()["skipped_steps"], 3);
  EXPECT_THAT(run.err,
              AllOf(HasSubstr("step 3 skipped; loss scale now 64. conv1, forward (inject): inf"),
                    HasSubstr("fc, forward (inject): NaN"), HasSubstr("step 31 skipped; loss scale now 64\n")));
  EXPECT_THAT(run.out, HasSubstr(R"("layer":"conv1","op":"inject","pass":"forward","value":"inf","cause":"injected")"));
}

TEST_P(OverflowCommand, ABackOffIsOneQuietLineUnlessAsked) {
  const ScratchFolder folder;
  std::vector<std::string> flags = {"--device", device.name(), "--config",
                                    folder.write("config", "loss_scale { initial: 16777216 }")};
  EXPECT_THAT(train_briefly(flags).err,
              AllOf(HasSubstr("step 1 skipped; loss scale now 8388608\n"), Not(HasSubstr("backward"))));
  flags.emplace_back("--explain");
  EXPECT_THAT(train_briefly(flags).err, HasSubstr("backward (cross_entropy): a gradient reached"));
}

TEST(OverflowOutput, AnEpochWithNoUpdateYetShowsNoLoss) {
  const Invocation run = train_briefly({"--max-steps", "1", "--inject", "inf:fc:1:backward"});
  EXPECT_THAT(run.err, AllOf(HasSubstr("] 1/1 loss - "), HasSubstr("epoch 1/1  loss - "), Not(HasSubstr("nan"))));
}

TEST_P(OverflowCommand, DivergenceExitsWithThreeAndNamesTheLayer) {
  for (const char* steps : {"12", "100"}) {
    const Invocation run =
        train_briefly({"--device", device.name(), "--max-steps", steps, "--inject", "nan:layer2.0.bn1:2-1000"});
    EXPECT_EQ(run.code, 3);
    EXPECT_THAT(run.err, testing::ContainsRegex("mezzo: training diverged .* layer2.0.bn1, forward"));
  }
  const Invocation run = train_briefly({"--device", device.name(), "--max-steps", "100", "--lr", "1e4"});
  EXPECT_EQ(run.code, 3);
  EXPECT_THAT(run.err, testing::ContainsRegex("mezzo: training diverged .*above FP16's 65504"));
}

TEST_P(OverflowCommand, MeasuringChangesNothing) {
  const ScratchFolder folder;
  std::vector<std::string> flags = {"--device", device.name(), "--deterministic", "--max-steps", "7"};
  const Invocation plain = train_briefly(flags);
  flags.insert(flags.end(), {"--numerics-every", "3", "--out", folder.path()});
  const Invocation measured = train_briefly(flags);
  EXPECT_EQ(measured.last_json().at("validation_loss").get<double>(),
            plain.last_json().at("validation_loss").get<double>());
  EXPECT_THAT(measured.out, AllOf(HasSubstr(R"("numerics","step":3,)"), HasSubstr(R"("numerics","step":6,)")));
  EXPECT_THAT(folder.read("numerics.html"), HasSubstr("at step 6"));
}

TEST_P(OverflowCommand, OverridesTakeLayersOutOfDanger) {
  const ScratchFolder folder;
  const auto at_risk = [&](std::vector<std::string> flags) {
    flags.insert(flags.begin(),
                 {"numerics", "--json", "--device", device.name(), "--image-size", "4", "--loss-scale", "1e8"});
    return invoke(flags).last_json().at("layers_at_risk").get<std::vector<std::string>>();
  };
  EXPECT_THAT(at_risk({}), testing::IsSupersetOf({"fc", "conv1"}));
  EXPECT_THAT(at_risk({"--layer-precision", "fc=fp32"}),
              AllOf(testing::Contains("conv1"), Not(testing::Contains("fc"))));
  EXPECT_THAT(at_risk({"--config", folder.write("config", R"(override { layer: "conv1" })")}),
              Not(testing::Contains("conv1")));
  EXPECT_THAT(at_risk({"--op-precision", "linear=bf16"}), Not(testing::Contains("fc")));
}

TEST(NumericsCommand, NamesStayTextInThePage) {
  const ScratchFolder folder;
  for (uint32_t i = 0; i < 8; ++i)
    folder.write_image("<img src=x>&/" + std::to_string(i % 2) + "/" + std::to_string(i) + ".png", 4, 4, i * 999);
  const Invocation run =
      invoke({"numerics", "--data", folder.path("<img src=x>&"), "--html", folder.path("page.html")});
  EXPECT_THAT(run.out, AllOf(HasSubstr("layer1.0.conv1"), HasSubstr("Recommended loss scale")));
  EXPECT_THAT(folder.read("page.html"),
              AllOf(HasSubstr("&#60;img src=x&#62;&#38;"), Not(HasSubstr("<img")), Not(HasSubstr("http"))));
  EXPECT_EQ(invoke({"numerics", "--image-size", "4", "--html", folder.path("absent/page.html")}).code, 2);
}

}  // namespace

}  // namespace mezzo
