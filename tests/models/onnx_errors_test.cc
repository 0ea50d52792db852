#include <gmock/gmock.h>

#include <fstream>
#include <random>
#include "mezzo/framework/runtime/context.h"
#include "mezzo/models/onnx/node.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/onnx_builder.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

testing::AssertionResult is_refused(const OnnxBuilder& net, const std::vector<std::string>& words) {
  const ScratchFolder folder;
  return refuses([&] { OnnxModel(net.write(folder.path("net.onnx")))(Tensor::zeros({1})); }, words);
}

OnnxBuilder around(const std::function<std::string(OnnxBuilder&)>& make) {
  OnnxBuilder net;
  net.input("x", {1});
  net.output(net.node("Add", {"x", make(net)}));
  return net;
}

TEST(OnnxErrors, AllOpsThatAreLackedAreListedWithTheirNodes) {
  EXPECT_TRUE(is_refused(
      around([](OnnxBuilder& net) { return net.node("Det", {net.node("Det", {net.node("\x1b[2J", {"x"})})}); }),
      {"net.onnx", R"(Det ("value_1", "value_2"))", R"([2J ("value_0"))"}));
  OnnxBuilder newer = around([](OnnxBuilder&) { return "x"; });
  newer.model.mutable_operator_set(0)->set_version(99);
  EXPECT_TRUE(is_refused(newer, {"opset 99"}));
}

TEST(OnnxErrors, ABrokenGraphNamesItsCause) {
  EXPECT_TRUE(is_refused(around([](OnnxBuilder& net) { return net.node("Relu", {"value_1"}); }), {"cycle", "value_1"}));
  OnnxBuilder wrong = around([](OnnxBuilder& net) { return net.parameter("w", {4}); });
  wrong.graph().mutable_weight(0)->set_shape(0, int64_t{1} << 36);
  EXPECT_TRUE(is_refused(wrong, {"\"w\"", "16 bytes"}));
  OnnxBuilder endless = around([](OnnxBuilder& net) { return net.node("Again", {"x"}); });
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(
      R"(name: "Again" input: "a" output: "b" node { op: "Again" input: "a" output: "b" })",
      endless.model.add_function()));
  EXPECT_TRUE(is_refused(endless, {"nested over 24"}));
}

TEST(OnnxErrors, AConstantThatWouldFillTheMemory) {
  const auto whole = [](OnnxBuilder& net, int64_t value) { return net.constant(Tensor::from_integers({value}, {})); };
  EXPECT_TRUE(
      is_refused(around([](OnnxBuilder& net) { return net.node("ConstantOfShape", {net.sizes({100'000, 100'000})}); }),
                 {"fill the memory"}));
  EXPECT_TRUE(is_refused(
      around([&](OnnxBuilder& net) { return net.node("Range", {whole(net, 0), whole(net, 1L << 33), whole(net, 1)}); }),
      {"fill the memory"}));
  EXPECT_TRUE(
      is_refused(around([](OnnxBuilder& net) { return net.node("Tile", {net.sizes({1, 2}), net.sizes({1L << 40})}); }),
                 {"fill the memory"}));
}

TEST(OnnxErrors, ExternalDataMustLieInTheModelsFolder) {
  const ScratchFolder folder;
  std::filesystem::create_directory(folder.path("model"));
  const std::array values = {1.0F, 2.0F};
  for (const char* name : {"model/weights", "secret"})
    std::ofstream(folder.path(name)).write(reinterpret_cast<const char*>(values.data()), sizeof values);
  std::filesystem::create_symlink(folder.path("secret"), folder.path("model/link"));
  const auto load = [&](const std::string& location, const std::string& offset) {
    OnnxBuilder net = around([](OnnxBuilder& own) { return own.parameter("w", {1}); });
    onnx::Weight& weight = *net.graph().mutable_weight(0);
    weight.clear_content();
    weight.set_location(1);
    set_property(*weight.mutable_external(), "location", location);
    set_property(*weight.mutable_external(), "offset", offset);
    return OnnxModel(net.write(folder.path("model/net.onnx"))).parameters()[0].tensor.item();
  };
  EXPECT_EQ(load("weights", "4"), 2);
  EXPECT_TRUE(refuses([&] { load("weights", "8"); }, {"too short"}));
  for (const std::string& location : {std::string("../secret"), folder.path("secret"), std::string("link")})
    EXPECT_TRUE(refuses([&] { load(location, "0"); }, {"outside the model's folder"})) << location;
}

TEST(OnnxErrors, NamesOfAnyBytesStayText) {
  const ScratchFolder folder;
  const OnnxBuilder net = around([](OnnxBuilder& own) {
    return own.node("Add", {own.node("Add", {own.parameter("run/steps", {1}), own.parameter("a\x1b\xff..b", {1})}),
                            own.parameter("run", {1})});
  });
  OnnxModel model(net.write(folder.path("net.onnx")));
  Checkpoint(model).save(folder.path("weights.safetensors"));
  Checkpoint::load(folder.path("weights.safetensors")).restore(model);
  for (const auto& [name, tensor] : model.parameters()) EXPECT_THAT(name, testing::MatchesRegex("[ -.0-~]+"));
}

// Changes one thing that the format allows, so that most files get past the parser.
void mutate_graph(onnx::Graph& graph, std::mt19937& random, const std::vector<std::string>& ops) {
  const auto any_of = [&](auto& all) -> auto& { return all[static_cast<int>(random() % all.size())]; };
  constexpr std::array<int64_t, 10> kNumbers = {0, 1, -1, 2, 3, -2, 8, 1L << 31, INT64_MAX, INT64_MIN};
  static const std::vector<std::string> kAttributes = {"axis",      "axes",  "pads",       "strides",    "kernel_shape",
                                                       "perm",      "group", "to",         "keepdims",   "dilations",
                                                       "blocksize", "size",  "num_groups", "batch_dims", "ceil_mode"};
  onnx::Node& node = any_of(*graph.mutable_node());
  const std::string value =
      random() % 2 == 0 ? any_of(*graph.mutable_node()).output(0) : any_of(*graph.mutable_weight()).name();
  const uint32_t kind = random() % 8;
  if (kind <= 2) node.set_op(any_of(ops));
  if (kind == 2 || kind == 3) node.add_input(value);
  if (kind == 4 && node.input_size() > 0) any_of(*node.mutable_input()) = random() % 4 == 0 ? "" : value;
  if (kind == 5 && node.input_size() > 0) node.mutable_input()->RemoveLast();
  if (kind == 1 || kind == 6) {
    onnx::Attribute& attribute =
        node.attribute_size() > 0 && random() % 2 == 0 ? *node.mutable_attribute(0) : *node.add_attribute();
    if (!attribute.has_name()) attribute.set_name(any_of(kAttributes));
    attribute.set_integer(any_of(kNumbers));
    attribute.clear_integers();
    for (uint32_t i = random() % 5; i > 0; --i) attribute.add_integers(any_of(kNumbers));
  }
  if (onnx::Weight& weight = any_of(*graph.mutable_weight()); kind == 7 && weight.element() == onnx::i64) {
    Shape values = values_of(weight).integers();
    any_of(values) = any_of(kNumbers);
    set_values(weight, Tensor::from_integers(values, shape_of(weight)));
  }
}

// $MEZZO_MUTATIONS asks for more.
TEST(OnnxErrors, AMutatedFileRunsOrIsRefused) {
  const ScratchFolder folder;
  const std::string file = folder.path("net.onnx");
  const OnnxBuilder sound = small_classifier();
  std::vector<std::string> ops;
  for (const auto& [name, op] : onnx_ops()) ops.push_back(name);
  const Scoped small(thread_context().most_elements, int64_t{1} << 22);
  const char* asked = std::getenv("MEZZO_MUTATIONS");
  int refused = 0;
  const int trials = asked != nullptr ? std::stoi(asked) : 600;
  for (int trial = 0; trial < trials; ++trial) {
    std::mt19937 random(trial);
    onnx::Model model = sound.model;
    for (int i = 0; i < trial % 4; ++i) mutate_graph(*model.mutable_graph(), random, ops);
    std::string bytes = model.SerializeAsString();
    for (int i = 0; i < 3 && trial % 4 == 0; ++i) bytes[random() % bytes.size()] = static_cast<char>(random());
    std::ofstream(file, std::ios::binary) << bytes;
    try {
      OnnxModel imported(file);
      imported.to(Device::cpu());
      if (const Tensor output = imported(random_normal({2, 8, 8, 3})); requires_grad(output)) backward(sum(output));
      if (trial % 3 == 0) PretrainedWeights::load(file);
      const OnnxInputs inputs({OnnxBatch{{"x", random_normal({2, 3, 8, 8}, trial % 2 == 0 ? 1 : 1e5)}}});
      if (trial % 3 == 1) measure_numerics(file, inputs);
      if (trial % 3 == 2)
        convert_onnx(file, inputs, folder.path("half.onnx"), {trial % 5 == 0 ? Precision::kBf16 : Precision::kFp16});
    } catch (const Inaccurate&) {
      ++refused;
    } catch (const InvalidInput&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, trials / 4);
  EXPECT_LT(refused, trials * 9 / 10);
}

}  // namespace
}  // namespace mezzo
