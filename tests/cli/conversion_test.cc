#include "mezzo/tests/cli/invoke.h"

#include "mezzo/framework/io/npz.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/planted_network.h"

namespace mezzo {

namespace {

using testing::HasSubstr;

class ConversionCommand : public testing::Test {
 protected:
  std::string write_batch(const std::string& name) const {
    const Tensor x = random_normal({16, PlantedNetwork::kWidth});
    StoredTensor stored{"F32", x.shape(), std::vector<uint8_t>(x.bytes())};
    x.read_bytes(stored.bytes.data());
    write_safetensors(folder.path(name), {{"x", stored}}, {});
    return folder.path(name);
  }

  const ScratchFolder folder;
  const std::string half = folder.path("half.onnx");
};

TEST_F(ConversionCommand, ACheckFailsUntilTheFileIsRepaired) {
  PlantedNetwork net(PlantedFault::kLargeStream, 1);
  net.graph().mutable_node(1)->set_name("<script>\x1b");
  const std::string file = net.write(folder.path("net.onnx"));
  const std::string batch = write_batch("a.safetensors");
  const Invocation found =
      invoke({"numerics", "--json", "--check", "--model", file, "--inputs", batch, "--html", folder.path("page.html")});
  EXPECT_EQ(found.code, 3);
  EXPECT_EQ(found.last_json()["first_overflow"], "<script>\x1b");
  EXPECT_THAT(found.err, testing::AllOf(HasSubstr("in stem"), testing::Not(HasSubstr("\x1b"))));
  EXPECT_THAT(folder.read("page.html"), testing::AllOf(HasSubstr("&#60;script"), testing::Not(HasSubstr("<script"))));
  EXPECT_EQ(invoke({"numerics", "--model", file, "--inputs", batch}).code, 0);

  const std::vector<std::string> repair = {"export", "--json", "--checkpoint", file,       "--precision",
                                           "fp16",   "--out",  half,           "--inputs", batch};
  const auto with = [](std::vector<std::string> all, const std::vector<std::string>& more) {
    return all.insert(all.end(), more.begin(), more.end()), all;
  };
  EXPECT_EQ(invoke(with(repair, {"--tolerance", "1e-8"})).code, 3);
  EXPECT_FALSE(std::filesystem::exists(half));
  const nlohmann::json result = invoke(with(repair, {write_batch("b.safetensors")})).last_json();
  EXPECT_EQ(result["fp16_share"], 100);
  EXPECT_LT(result["error"], 0.005);
  EXPECT_TRUE(result["widened"].empty());
  EXPECT_FALSE(result["rescaled"].empty());
  EXPECT_EQ(invoke({"numerics", "--check", "--model", half, "--inputs", write_batch("c.safetensors")}).code, 0);
}

TEST_F(ConversionCommand, WhatMakesNoSenseIsRefused) {
  const std::string file = PlantedNetwork(PlantedFault::kNone, 1).write(folder.path("net.onnx"));
  const std::string batch = write_batch("a.safetensors");
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases = {
      {{"numerics", "--check", "--model", file}, "random ones prove nothing"},
      {{"numerics", "--check", "--model", "resnet8"}, "real inputs"},
      {{"numerics", "--model", file, "--data", folder.path()}, "--inputs"},
      {{"numerics", "--model", file, "--inputs", "tests/cli/inputs.npz"}, "float32 [n, 16]"},
      {{"numerics", "--model", file, "--inputs", folder.write("text.npz", "no zip")}, "text.npz"},
      {{"numerics", "--model", file, "--inputs", batch, "--tolerance", "nan"}, "above 0"},
      {{"export", "--checkpoint", file, "--precision", "fp16", "--out", half}, "real inputs"},
      {{"export", "--checkpoint", file, "--precision", "fp8", "--out", half, "--inputs", batch}, "not fp8"},
      {{"export", "--checkpoint", file, "--precision", "fp16", "--out", file, "--inputs", batch},
       "an input of this command"},
      {{"export", "--checkpoint", file, "--out", half, "--inputs", batch}, "--precision"}};
  for (const auto& [arguments, cause] : cases) {
    const Invocation refused = invoke(arguments);
    EXPECT_EQ(refused.code, 2) << refused.err;
    EXPECT_THAT(refused.err, HasSubstr(cause));
  }
}

// NumPy wrote it compressed, with x in float64 and column by column.
TEST_F(ConversionCommand, NumPysFilesAreRead) {
  const OnnxBatch batch = OnnxInputs::from_files({"tests/cli/inputs.npz"}).read(0);
  EXPECT_EQ(batch.at("x").shape(), (Shape{2, 3}));
  EXPECT_TRUE(has_values(batch.at("x"), {0, 1, 2, 3, 4, 5}));
  EXPECT_EQ(batch.at("keep").integers(), (Shape{1, 0, 1, 1, 1, 0}));
  std::filesystem::copy("tests/cli/inputs.npz", folder.path("whole.npz"));
  const std::string bytes = folder.read("whole.npz");
  for (size_t place = 0; place < bytes.size(); place += 3) {
    std::string damaged = bytes;
    damaged[place] ^= 0x10;
    try {
      for (const auto& [name, array] : read_npz(folder.write("damaged.npz", damaged))) {
        if (name == "x") {
          EXPECT_EQ(array, read_npz(folder.path("whole.npz")).at("x")) << place;
        }
      }
    } catch (const InvalidInput& error) {
      EXPECT_THAT(error.what(), HasSubstr("damaged.npz"));
    }
  }
}

TEST_F(ConversionCommand, ACheckpointComesOutForAnySizeWhereItsNetworkAllows) {
  const std::string photos = write_photos(folder, "photos", {"red", "green"}, 10);
  ASSERT_EQ(invoke({"train", "--device", "cpu", "--model", "resnet8", "--image-size", "8", "--epochs", "12", "--data",
                    photos, "--out", folder.path("run")})
                .code,
            0);
  for (const char* precision : {"fp16", "bf16"}) {
    const Invocation exported =
        invoke({"export", "--json", "--checkpoint", folder.path("run"), "--precision", precision, "--out", half});
    ASSERT_EQ(exported.code, 0) << exported.err;
    EXPECT_GT(exported.last_json()["fp16_share"], 50);
    EXPECT_EQ(OnnxModel(half).inputs()[0].shape, (Shape{-1, -1, -1, 3}));
    EXPECT_EQ(TrainedModel(half).classify(photos + "/green/3.jpg").name, "green");
    EXPECT_EQ(invoke({"numerics", "--check", "--model", half, "--data", photos + "/red", "--image-size", "9x12",
                      "--tolerance", "0.03"})
                  .code,
              0);
  }
  class Flattening : public Module {
    Tensor forward(const Tensor& x) override { return reshape(x, {x.size(0), x.size(1) * x.size(2), 3}); }
  } flattening;
  export_onnx(flattening, Tensor::zeros({1, 8, 8, 3}), half, {.any_image_size = true});
  EXPECT_EQ(OnnxModel(half).inputs()[0].shape, (Shape{-1, 8, 8, 3}));
}

}  // namespace

}  // namespace mezzo
