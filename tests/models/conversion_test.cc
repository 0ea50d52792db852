#include "mezzo/models/conversion/conversion.h"

#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/planted_network.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {

namespace {

using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;

class Converting : public testing::Test {
 protected:
  static OnnxInputs batches_of(const Shape& shape, int count = 4) {
    std::vector<OnnxBatch> batches(count);
    for (OnnxBatch& batch : batches) batch["x"] = random_normal(shape);
    return batches;
  }
  static OnnxInputs rows() { return batches_of({16, PlantedNetwork::kWidth}); }

  Conversion convert(const OnnxBuilder& net, const OnnxInputs& inputs, const ConversionOptions& options = {}) const {
    return convert_onnx(net.write(file), inputs, half, options);
  }

  // Both files by the importer and in FP32, so that only the weights' roundings lie between them.
  testing::AssertionResult computes_the_same(const OnnxBatch& batch, double tolerance = 0.005) const {
    const auto output_of = [&](const std::string& name) {
      OnnxModel model(name, {.channels_first = false});
      model.to(Device::cpu(), Precision::kFp32);
      model.eval();
      return model.run_named(batch).begin()->second.values();
    };
    return is_close_overall(output_of(half), output_of(file), tolerance);
  }

  std::vector<std::string> ops_in_fp32(const OnnxInputs& inputs) const {
    std::vector<std::string> ops;
    for (const NodeNumerics& node : measure_numerics(half, inputs).nodes) {
      if (node.type == DType::kFloat32) ops.push_back(node.op);
    }
    return ops;
  }

  const ScratchFolder folder;
  const std::string file = folder.path("net.onnx");
  const std::string half = folder.path("half.onnx");
};

TEST_F(Converting, AHealthyNetworkIsSafeAndKeepsThePrecisionTable) {
  for (int seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    const Conversion conversion = convert(PlantedNetwork(PlantedFault::kNone, seed), rows());
    EXPECT_TRUE(is_safe(file, rows()));
    EXPECT_TRUE(is_safe(half, rows()));
    EXPECT_THAT(conversion.widened, IsEmpty());
    EXPECT_THAT(conversion.rescaled, IsEmpty());
    EXPECT_EQ(conversion.share, 100);
    EXPECT_GT(conversion.error, 1e-4);
    EXPECT_LE(conversion.held_back_error.value_or(INFINITY), conversion.error);
  }
}

TEST_F(Converting, APlantedFaultIsFoundAndRescaledAway) {
  using enum PlantedFault;
  for (const PlantedFault fault : {kLargeStream, kLargeHidden, kSmallHidden, kSmallStream, kWrittenNorm}) {
    for (int seed = 0; seed < 4; ++seed) {
      SCOPED_TRACE(fmt::format("fault {}, seed {}", static_cast<int>(fault), seed));
      const PlantedNetwork net(fault, seed);
      const OnnxInputs inputs = rows();
      const Conversion conversion = convert(net, inputs);
      EXPECT_FALSE(is_safe(file, inputs));
      EXPECT_THAT(conversion.widened, IsEmpty());
      EXPECT_EQ(conversion.share, 100);
      EXPECT_TRUE(is_safe(half, rows(), {.tolerance = 0.005}));
      EXPECT_TRUE(computes_the_same(rows().read(0)));
      for (const NodeNumerics& node : measure_numerics(half, inputs).nodes)
        EXPECT_TRUE(node.type == DType::kFloat32 || node.histogram.headroom_bits() > 1.99) << node.description();
    }
  }
}

TEST_F(Converting, TheFirstOverflowIsNamedEvenIfALaterNodeHidesIt) {
  const Conversion conversion = convert(PlantedNetwork(PlantedFault::kSaturated, 0, 1), rows());
  const OnnxNumerics numerics = measure_numerics(file, rows(), {.tolerance = 1e9});
  ASSERT_FALSE(numerics.is_safe());
  EXPECT_EQ(numerics.nodes.at(numerics.first_overflow).layer, "blocks.0.up");
  EXPECT_THAT(numerics.verdict(), HasSubstr("(MatMul) in blocks.0.up"));
  // No scale passes a tanh.
  EXPECT_THAT(conversion.widened,
              testing::AllOf(testing::SizeIs(3), testing::Each(Field(&OnnxChange::layer, "blocks.0.up"))));
  EXPECT_LT(conversion.share, 100);
  EXPECT_TRUE(is_safe(half, rows()));
}

// The sum is far larger than what is left of it in the end.
TEST_F(Converting, ACancellationIsWidenedWithoutItsMatmuls) {
  OnnxBuilder net;
  const std::string raised = net.node("Add", {net.linear("first", net.input("x", {-1, 16}), 16, 16), net.number(1000)});
  const std::string lowered = net.node("Sub", {raised, net.number(1000)});
  net.output(net.linear("last", net.node("Relu", {lowered}), 16, 16));
  const Conversion conversion = convert(net, rows());
  EXPECT_THAT(conversion.widened,
              testing::ElementsAre(Field(&OnnxChange::node, raised), Field(&OnnxChange::node, lowered)));
  EXPECT_EQ(conversion.share, 100);
  const OnnxNumerics numerics = measure_numerics(file, rows());
  const auto node = std::ranges::find(numerics.nodes, raised, &NodeNumerics::node);
  EXPECT_EQ(node->risk, "loses accuracy");
  EXPECT_NEAR(node->cost, numerics.error, 0.1 * numerics.error);
}

TEST_F(Converting, SmallCostsAreEstimatedWell) {
  OnnxBuilder net;
  const std::string branch = net.node("Tanh", {net.input("x", {-1, 64})});
  net.output(net.node("Add", {net.node("Mul", {branch, net.number(0.01F)}), net.node("Neg", {"x"})}));
  const OnnxNumerics numerics = measure_numerics(net.write(file), batches_of({64, 64}, 1));
  const auto node = std::ranges::find(numerics.nodes, branch, &NodeNumerics::node);
  // The root mean square of tanh(x) is 0.63.
  EXPECT_GT(node->cost, 0.005 * node->error);
  EXPECT_LT(node->cost, 0.025 * node->error);
}

TEST_F(Converting, AMaskIsMendedThoughTheInputsHideNothing) {
  for (const bool is_one_node : {false, true}) {
    OnnxBuilder net;
    const std::string heads = net.linear("heads", net.input("x", {-1, 1, 4, 8}), 8, 8);
    const std::string hidden = net.node(
        "Sub",
        {net.number(1), net.node("Cast", {net.input("keep", {-1, 1, 4, 4}, onnx::i64)}, {R"(name: "to" integer: 1)"})});
    const std::string mask = net.node("Mul", {hidden, net.number(-3.4e38F)});
    const std::string scores =
        net.node("MatMul", {heads, net.node("Transpose", {heads}, {R"(name: "perm" integers: [0, 1, 3, 2])"})});
    net.output(is_one_node ? net.node("Attention", {heads, heads, heads, mask})
                           : net.node("MatMul", {net.node("Softmax", {net.node("Add", {scores, mask})}), heads}));
    const Tensor keep = Tensor::full({2, 1, 4, 4}, 1, DType::kInt64);
    const Conversion conversion = convert(net, {{OnnxBatch{{"x", random_normal({2, 1, 4, 8})}, {"keep", keep}}}});
    EXPECT_THAT(conversion.mended, testing::SizeIs(1));
    EXPECT_THAT(conversion.widened, IsEmpty());
    const OnnxInputs padded(
        {OnnxBatch{{"x", random_normal({2, 1, 4, 8})}, {"keep", keep * (arange(0, 4) < 3).to(DType::kInt64)}}});
    EXPECT_TRUE(is_safe(half, padded));
    EXPECT_TRUE(computes_the_same(padded.read(0)));
    EXPECT_THAT(measure_numerics(file, padded).verdict(), HasSubstr("gives NaN of a mask"));
  }
}

TEST_F(Converting, AnEpsilonStaysThoughTheInputsNeverNeedIt) {
  OnnxBuilder net;
  const std::string positive =
      net.node("Abs", {net.node("MatMul", {net.input("x", {-1, 16}), net.parameter("weight", {16, 16})})});
  const std::string sum = net.node("Add", {positive, net.number(1e-12F)});
  net.output(net.node("Div", {positive, sum}));
  EXPECT_THAT(convert(net, rows()).widened, Contains(Field(&OnnxChange::reason, HasSubstr("epsilon of 1e-12"))));
  const OnnxInputs zeros({OnnxBatch{{"x", Tensor::zeros({1, 16})}}});
  EXPECT_FALSE(is_safe(file, zeros));
  EXPECT_TRUE(is_safe(half, zeros));
}

TEST_F(Converting, AHeldBackBatchHasRoomToo) {
  OnnxBuilder net;
  net.output(net.linear("last", net.node("Relu", {net.linear("first", net.input("x", {-1, 16}), 16, 16)}), 16, 16));
  const OnnxInputs inputs({rows().read(0), {{"x", random_normal({4, 16}, 3000)}}});
  convert(net, inputs);
  for (const NodeNumerics& node : measure_numerics(half, inputs).nodes) EXPECT_EQ(node.risk, "") << node.description();
}

TEST_F(Converting, ATrainingExportComesOutForEvaluationInBothTypes) {
  for (const Precision precision : {Precision::kFp16, Precision::kBf16}) {
    const OnnxInputs images = batches_of({4, 3, 8, 8});
    EXPECT_EQ(convert(small_classifier(), images, {precision, 0.05}).share, 100);
    const onnx::Model written = read_onnx(half);
    EXPECT_EQ(std::ranges::count(written.graph().node(), "RandomUniformLike", &onnx::Node::op), 0);
    EXPECT_EQ(std::ranges::find(written.graph().weight(), "fc.weight", &onnx::Weight::name)->element(),
              precision == Precision::kFp16 ? onnx::fp16 : onnx::bf16);
    EXPECT_EQ(written.graph().output(0).SerializeAsString(), small_classifier().graph().output(0).SerializeAsString());
    EXPECT_EQ(measure_numerics(half, images).options.precision, precision);
    EXPECT_TRUE(computes_the_same(images.read(0), 0.02));
    EXPECT_THAT(ops_in_fp32(images), testing::ElementsAre("Cast", "ReduceMean", "Reshape", "Dropout", "Cast"));
  }
}

TEST_F(Converting, Bf16RaisesAnOldOpset) {
  OnnxBuilder net(11);
  const std::string wide =
      net.node("Unsqueeze", {net.linear("fc", net.input("x", {-1, 4, 16}), 16, 16)}, {R"(name: "axes" integers: 1)"});
  net.output(net.node("ReduceMax", {net.node("Softmax", {wide}, {R"(name: "axis" integer: 2)"})},
                      {R"(name: "axes" integers: 3)"}));
  convert(net, batches_of({2, 4, 16}), {Precision::kBf16, 0.05});
  EXPECT_EQ(read_onnx(half).operator_set(0).version(), 22);
  EXPECT_TRUE(computes_the_same({{"x", random_normal({2, 4, 16})}}, 0.02));
}

TEST_F(Converting, AFileWithCastsRunsAsItIsWritten) {
  for (const bool narrows : {true, false}) {
    OnnxBuilder net;
    const auto cast_to = [&](const std::string& x, int32_t element) {
      return net.node("Cast", {x}, {fmt::format(R"(name: "to" integer: {})", element)});
    };
    const std::string large =
        net.node("Mul", {cast_to(cast_to(net.linear("fc", net.input("x", {-1, 16}), 16, 16), onnx::fp16), onnx::fp32),
                         net.number(1e6F)});
    const std::string stored = cast_to(large, narrows ? onnx::fp16 : onnx::fp32);
    net.output(cast_to(stored, onnx::fp32));
    const OnnxNumerics numerics = measure_numerics(net.write(file), rows());
    EXPECT_TRUE(numerics.is_as_written);
    EXPECT_EQ(numerics.is_safe(), !narrows);
    EXPECT_EQ(narrows ? numerics.nodes.at(numerics.first_overflow).node : stored, stored);
    convert(net, rows());
    EXPECT_TRUE(is_safe(half, rows()));
  }
}

TEST_F(Converting, BranchesAndSequencesAreKept) {
  OnnxBuilder net;
  const std::string hidden = net.linear("first", net.input("x", {-1, 16}), 16, 16);
  net.node("SplitToSequence", {hidden, net.sizes({8, 8})}, {R"(name: "axis" integer: 1)"});
  net.constant(Tensor::from_integers({1}, {}), "one");
  net.graph().mutable_node()->rbegin()->set_output(0, "parts");
  net.parameter("weight", {8, 8});
  const auto branch = [](const std::string& name, const std::string& op) {
    return fmt::format(R"(name: "{}_branch" graph {{ node {{ op: "SequenceAt" input: ["parts", "one"] output: "part" }}
        node {{ op: "MatMul" input: ["part", "weight"] output: "product" }} node {{ op: "{}" input: "product" output: "y" }} output {{ name: "y" }} }})",
                       name, op);
  };
  net.output(net.node("If", {net.input("which", {}, onnx::boolean)}, {branch("then", "Relu"), branch("else", "Neg")}));
  const auto batch = [](float which) {
    return OnnxBatch{{"x", random_normal({4, 16})}, {"which", Tensor::full({}, which, DType::kBool)}};
  };
  EXPECT_EQ(convert(net, {{batch(1)}}).share, 100);
  EXPECT_TRUE(computes_the_same(batch(0)));
  EXPECT_TRUE(computes_the_same(batch(1)));
}

TEST_F(Converting, AToleranceThatCannotBeMetWritesNothing) {
  const PlantedNetwork net(PlantedFault::kNone, 0);
  EXPECT_TRUE(
      refuses<Inaccurate>([&] { convert(net, rows(), {.tolerance = 1e-7}); }, {"1e-07", "nothing was written"}));
  EXPECT_FALSE(std::filesystem::exists(half));
  const Conversion tight = convert(net, rows(), {.tolerance = 5e-4});
  EXPECT_LE(tight.error, 5e-4);
  EXPECT_THAT(tight.share, testing::AllOf(testing::Gt(0), testing::Lt(100)));
}

TEST_F(Converting, NanInFp32IsNoFaultOfThePrecision) {
  OnnxBuilder net;
  net.output(net.node("Sqrt", {net.linear("fc", net.input("x", {-1, 16}), 16, 16)}));
  EXPECT_TRUE(refuses<Inaccurate>([&] { convert(net, rows()); }, {"even in FP32"}));
  EXPECT_THAT(measure_numerics(file, rows()).verdict(), HasSubstr("(Sqrt) in fc gives NaN in FP32 too"));
}

TEST_F(Converting, WrongInputsShowWhatTheModelWants) {
  PlantedNetwork(PlantedFault::kNone, 0).write(file);
  const auto is_refused = [&](const OnnxBatch& batch, const std::string& cause) {
    return refuses([&] { measure_numerics(file, {{batch}}); }, {cause, R"(wants "x" as float32 [n, 16])"});
  };
  EXPECT_TRUE(is_refused({{"arr_0", random_normal({2, 16})}}, "\"arr_0\" is no input"));
  EXPECT_TRUE(is_refused({}, "\"x\" is missing"));
  EXPECT_TRUE(is_refused({{"x", Tensor::zeros({2, 16}, DType::kInt64)}}, "integers"));
  EXPECT_TRUE(is_refused({{"x", random_normal({16, 2})}}, "shape [16, 2]"));
  EXPECT_TRUE(is_refused({{"x", Tensor::full({2, 16}, NAN)}}, "NaN"));
  EXPECT_TRUE(is_refused({{"x", Tensor::zeros({0, 16})}}, "empty"));
  EXPECT_TRUE(refuses([&] { measure_numerics(file, std::vector<OnnxBatch>()); }, {"random ones prove nothing"}));
}

}  // namespace

}  // namespace mezzo
