#include <fmt/ranges.h>
#include <gmock/gmock.h>
#include <random>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/onnx_builder.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Onnx);

std::vector<std::string> names_in(const std::vector<NamedTensor>& tensors) {
  std::vector<std::string> names;
  names.reserve(tensors.size());
  for (const NamedTensor& each : tensors) names.push_back(each.name);
  return names;
}

// What small_classifier() writes.
struct WrittenClassifier : Module {
  struct Block : Module {
    Tensor forward(const Tensor& x) override { return x + bn(conv(x)) * gain; }

    Module& conv = add("conv", Conv2d(8, 8, 3, {.padding = 1, .bias = false}));
    Module& bn = add("bn", BatchNorm(8));
    Tensor gain = add_buffer("gain", Tensor::zeros({8}));
  };

  Tensor forward(const Tensor& x) override { return fc(global_avg_pool(blocks(relu(bn1(conv1(x)))))); }

  Module& conv1 = add("conv1", Conv2d(3, 8, 3, {.padding = 1, .bias = false}));
  Module& bn1 = add("bn1", BatchNorm(8));
  Module& blocks = add("blocks", Sequential(Block()));
  Module& fc = add("fc", Linear(8, 5));
};

TEST_P(Onnx, TrainsAsTheSameNetworkWrittenByHand) {
  const ScratchFolder folder;
  OnnxModel imported(small_classifier(-1, 1).write(folder.path("net.onnx")));
  WrittenClassifier written;
  Checkpoint weights = imported.state_dict();
  weights.tensors.at("blocks.0.gain").shape = {8};
  weights.restore(written);
  EXPECT_EQ(names_in(imported.parameters()), names_in(written.parameters()));
  for (Module* model : std::array<Module*, 2>{&imported, &written}) {
    model->to(device, Precision::kFp32);
    Sgd optimizer(*model, {.lr = 0.1F});
    manual_seed(4);
    const Tensor images = random_normal({4, 8, 8, 3}).to(device);
    const Tensor labels = Tensor::from_integers({0, 1, 2, 4}, {4}, DType::kInt64, device);
    CapturedStep step(device, [&] {
      optimizer.backward(cross_entropy((*model)(images), labels));
      optimizer.step();
    });
    for (int i = 0; i < 4; ++i) step();
  }
  const Checkpoint ours(imported);
  for (const auto& [name, tensor] : ours.tensors) {
    if (tensor.dtype != "F32") continue;
    EXPECT_TRUE(is_close(ours.get(name), Checkpoint(written).get(name), 1e-4)) << name;
  }
}

TEST_P(Onnx, WhatDropsFollowsTheModeAndIsLeftOutOfTheFile) {
  const ScratchFolder folder;
  OnnxModel model(small_classifier().write(folder.path("net.onnx")));
  model.to(device, Precision::kFp32);
  const Tensor images = random_normal({16, 8, 8, 3}).to(device);
  model.layer("bn1").freeze();
  EXPECT_NE(model(images).values(), model(images).values());
  EXPECT_TRUE(has_values(model.buffers()[0].tensor, std::vector<float>(8)));
  model.eval();
  model.save(folder.path("out.onnx"));
  const onnx::Model saved = read_onnx(folder.path("out.onnx"));
  for (const onnx::Node& node : saved.graph().node())
    EXPECT_TRUE(!node.op().starts_with("Random") && (node.op() != "Dropout" || node.input_size() == 2)) << node.op();
  OnnxModel again(folder.path("out.onnx"), {.channels_first = false});
  again.to(device, Precision::kFp32);
  again.eval();
  EXPECT_EQ(again.state_dict().tensors, model.state_dict().tensors);
  EXPECT_TRUE(is_close(again(permute(images, {0, 3, 1, 2})), model(images), 1e-6));
}

TEST_P(Onnx, BlameHealingAndFaultsNameItsLayers) {
  const ScratchFolder folder;
  OnnxBuilder net;
  const std::string hidden = net.linear("blocks.3.mlp.fc1", net.input("x", {-1, 8}), 8, 8);
  net.layer = "blocks.3.mlp";
  net.output(net.linear("head", net.node("Tanh", {net.node("Mul", {hidden, net.number(1e6F)})}), 8, 2));
  OnnxModel model(net.write(folder.path("net.onnx")));
  model.to(device);
  const Tensor x = random_normal({4, 8});
  EXPECT_EQ(find_blame(model, [&] { return sum(model(x.to(device))); }).value_or(Blame()).layer, "blocks.3.mlp");
  AdamW optimizer(model);
  const Samples rows{4, [&](int64_t row, int64_t) { return Sample{select(x, 0, row), Tensor::zeros({2})}; }};
  const Progress end = train(model, optimizer, rows, {}, mse_loss, {.epochs = 30, .batch_size = 4});
  EXPECT_THAT(end.promoted, testing::Contains(testing::Field(&Promotion::layer, "blocks.3.mlp")));
  const Module::HookHandle hook = model.layer("blocks.3.mlp.fc1").on_output([](const Tensor& y) { return y * 0; });
  EXPECT_TRUE(is_close(select(model(x.to(device)), 0, 0), select(model(x.to(device)), 0, 1), 0));
}

// With dropout, the exporter writes attention out, and adds its mask of bool.
TEST_P(Onnx, AttentionThatTheExporterTookApartIsWhole) {
  const ScratchFolder folder;
  OnnxBuilder net;
  const std::string x = net.input("x", {-1, 6, 8});
  const std::string mask = net.input("mask", {-1, 1, 1, 6}, onnx::boolean);
  const auto heads = [&](const std::string& name) {
    return net.node("Transpose", {net.node("Reshape", {net.linear(name, x, 8, 8), net.sizes({0, 6, 2, 4})})},
                    {R"(name: "perm" integers: [0, 2, 1, 3])"});
  };
  const std::array projected = {heads("q"), heads("k"), heads("v")};
  net.source = "scaled_dot_product_attention";
  const std::string turned =
      net.node("Reshape", {net.node("Transpose", {net.node("Reshape", {projected[1], net.sizes({-1, 6, 4})})},
                                    {R"(name: "perm" integers: [0, 2, 1])"}),
                           net.sizes({-1, 2, 4, 6})});
  const auto scaled = [&](const std::string& each) {
    return net.node("Mul", {each, net.node("Sqrt", {net.node("CastLike", {net.number(0.5F), each})})});
  };
  const std::string scores = net.node("Add", {net.node("MatMul", {scaled(projected[0]), scaled(turned)}), mask});
  net.output(net.node("MatMul", {net.node("Dropout", {net.node("Softmax", {scores}, {R"(name: "axis" integer: -1)"}),
                                                      net.number(0.5F)}),
                                 projected[2]}));
  OnnxModel model(net.write(folder.path("net.onnx")), {.channels_first = false});
  model.to(device, Precision::kFp32);
  model.eval();
  const Tensor input = random_normal({3, 6, 8}).to(device);
  const Tensor seen = reshape(arange(0, 18, 1, device), {3, 1, 1, 6}) < 16;
  const std::vector<NamedTensor> weights = model.parameters();
  const auto own = [&](size_t i) {
    return transpose(reshape(linear(input, weights[2 * i].tensor, weights[2 * i + 1].tensor), {3, 6, 2, 4}), 1, 2);
  };
  const Tensor output = model.run_named({{"x", input}, {"mask", seen}}).begin()->second;
  EXPECT_TRUE(is_close(output, attention(own(0), own(1), own(2), {.mask = log(seen)}), 1e-5));
  EXPECT_THAT(model.sites(), testing::Contains(testing::Field(&Site::op, "attention")));
}

TEST_P(Onnx, TiedWeightsConstantsFunctionsAndBranches) {
  const ScratchFolder folder;
  OnnxBuilder net;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(name: "Twice" domain: "own" input: "a" output: "b"
      node { op: "LeakyRelu" input: "a" output: "c" attribute { name: "alpha" reference: "slope" } }
      node { op: "Add" input: ["c", "c"] output: "b" })",
                                                            net.model.add_function()));
  net.declare("embed.weight", "PARAMETER");
  const std::string table = net.parameter("head.weight", {5, 4});
  net.layer = "embed";
  const std::string ids = net.input("ids", {-1}, onnx::i64);
  const std::string rows = net.node("Twice", {net.node("Gather", {table, ids})}, {R"(name: "slope" real: 0.5)"});
  net.graph().mutable_node()->rbegin()->set_domain("own");
  const auto branch = [&](const std::string& name, const std::string& op) {
    return "name: '" + name + "' graph { node { op: '" + op + "' input: '" + rows +
           "' output: 'y' } output { name: 'y' } }";
  };
  const std::string is_long = net.node("Greater", {net.node("Size", {ids}), net.sizes({2})});
  net.output(
      net.node("Add", {net.node("If", {is_long}, {branch("then_branch", "Neg"), branch("else_branch", "Identity")}),
                       net.buffer("shift", Tensor::full({4}, 1), false)}));
  OnnxModel model(net.write(folder.path("net.onnx")));
  model.to(device, Precision::kFp32);
  EXPECT_EQ(model.parameter_count(), 20);
  EXPECT_THAT(model.state_dict().tensors,
              testing::ElementsAre(testing::Key("embed.weight"), testing::Key("head.weight")));
  for (const Shape& given : {Shape{4, -2}, Shape{0, 1, 2}, Shape{3, 3}}) {
    const Tensor picks = Tensor::from_integers(given, {std::ssize(given)}, DType::kInt64, device);
    EXPECT_TRUE(is_close(
        model(picks),
        leaky_relu(index_select(model.parameters()[0].tensor, 0, picks), 0.5F) * (given.size() > 2 ? -2 : 2) + 1,
        1e-6));
  }
}

TEST(OnnxWeights, ALayerThatIsRegisteredTwiceSharesItsVectorsAndEqualOnesStayApart) {
  const ScratchFolder folder;
  OnnxBuilder net;
  std::string x = net.input("x", {-1, 4});
  const std::string gain = net.parameter("first.weight", {4});
  for (const auto& [layer, passed] :
       {std::pair<std::string, std::string>{"first", "first"}, {"again", "first"}, {"equal", "equal"}}) {
    if (layer != "first") net.declare(layer + ".weight", "PARAMETER");
    net.layer = layer;
    x = net.node("LayerNormalization", {x, gain});
    set_property(*net.graph().mutable_node()->rbegin()->mutable_property(), "pkg.torch.onnx.fx_node",
                 fmt::format("(args = (%x, [4], %p_{}.weight), kwargs = {{}})", passed));
  }
  net.output(x);
  const OnnxModel model(net.write(folder.path("net.onnx")));
  EXPECT_THAT(names_in(model.parameters()), testing::ElementsAre("first.weight", "equal.weight"));
  EXPECT_THAT(model.tied_names(), testing::ElementsAre(testing::Pair("again.weight", "first.weight")));
}

// The layout of a value is bookkeeping, which must never show.
TEST_P(Onnx, RandomViewsGiveWhatThePlainOpsDo) {
  const ScratchFolder folder;
  std::mt19937 random(5);
  for (int trial = 0; trial < 60; ++trial) {
    OnnxBuilder net;
    const Tensor x = random_normal({2, 1, 4, 6}).to(device);
    std::string value = net.input("x", x.shape());
    Tensor expected = x;
    for (int step = 0; step < 6; ++step) {
      const auto axis = static_cast<int>(random() % expected.rank());
      Shape shape = expected.shape();
      const uint32_t kind = random() % 6;
      if (kind == 0) {
        std::vector<int> order(expected.rank());
        std::iota(order.begin(), order.end(), 0);
        std::ranges::shuffle(order, random);
        value = net.node("Transpose", {value}, {fmt::format("name: 'perm' integers: {}", order)});
        expected = permute(expected, order);
      } else if (kind <= 2) {
        if (kind == 1 && axis > 0) shape[axis - 1] *= shape[axis], shape.erase(shape.begin() + axis);
        if (kind == 2) shape.insert(shape.begin() + axis, shape[axis] % 2 == 0 ? 2 : 1), shape[axis + 1] /= shape[axis];
        value = net.node("Reshape", {value, net.sizes(shape)});
        expected = reshape(expected, shape);
      } else if (kind == 3) {
        std::ranges::replace(shape, 1, 3);
        value = net.node("Expand", {value, net.sizes(shape)});
        expected = expand(expected, shape);
      } else if (kind == 4) {
        const Tensor term = random_normal({shape.begin() + axis, shape.end()});
        value = net.node("Sub", {net.constant(term), value});
        expected = term.to(device) - expected;
      } else {
        value =
            net.node("Softmax", {net.node("Concat", {value, value}, {fmt::format("name: 'axis' integer: {}", axis)})},
                     {fmt::format("name: 'axis' integer: {}", axis)});
        expected = transpose(softmax(transpose(concatenate({expected, expected}, axis), axis, -1)), axis, -1);
      }
    }
    net.output(value);
    OnnxModel model(net.write(folder.path("net.onnx")), {.channels_first = false});
    model.to(device, Precision::kFp32);
    EXPECT_EQ(model(x).shape(), expected.shape()) << trial;
    EXPECT_TRUE(is_close(model(x), expected, 1e-5)) << trial;
  }
}

// The result of a file with one input, in FP32.
Tensor result_of(OnnxBuilder& net, const std::string& output, const Tensor& x) {
  const ScratchFolder folder;
  net.output(output);
  OnnxModel model(net.write(folder.path("net.onnx")), {.channels_first = false});
  model.to(x.device(), Precision::kFp32);
  return model(x).detach().clone();
}

TEST_P(Onnx, ABatchNormOfStatisticsThatTheGraphComputes) {
  for (const Shape& shape : {Shape{1, 6, 10}, Shape{3, 6, 10}}) {
    OnnxBuilder net;
    const std::string input = net.input("x", shape);
    const std::string axes = net.sizes({0, 2});
    const auto mean_of = [&](const std::string& value, int keeps) {
      return net.node("ReduceMean", {value, axes}, {fmt::format("name: 'keepdims' integer: {}", keeps)});
    };
    const std::string centred = net.node("Sub", {input, mean_of(input, 1)});
    const Tensor gain = random_normal({6, 1});
    const Tensor shift = random_normal({6, 1});
    const std::string output =
        net.node("BatchNormalization", {input, net.constant(gain.view({6})), net.constant(shift.view({6})),
                                        mean_of(input, 0), mean_of(net.node("Mul", {centred, centred}), 0)});
    const Tensor x = random_normal(shape);
    const Tensor expected = (x - mean_along(x, {0, 2}, true)) * rsqrt(var(x, {0, 2}, true, 0) + 1e-5F) * gain + shift;
    EXPECT_TRUE(is_close(result_of(net, output, x.to(device)), expected, 1e-5)) << shape[0];
  }
}

TEST_P(Onnx, AScatterIntoNeighbouringRowsOrOthers) {
  const Tensor x = Tensor::from_values({1, 2, 3, 4}, {4, 1}, DType::kFloat32, device);
  for (const auto& [rows, expected] : std::vector<std::pair<Shape, std::vector<float>>>{{{0, 1}, {8, 9, 3, 4}},
                                                                                        {{1, 2}, {1, 8, 9, 4}},
                                                                                        {{2, 3}, {1, 2, 8, 9}},
                                                                                        {{2, 1}, {1, 9, 8, 4}},
                                                                                        {{-1, 0}, {9, 2, 3, 8}}}) {
    OnnxBuilder net;
    const std::string output =
        net.node("ScatterND", {net.input("x", {4, 1}), net.constant(Tensor::from_integers(rows, {2, 1})),
                               net.constant(Tensor::from_values({8, 9}, {2, 1}))});
    EXPECT_TRUE(has_values(result_of(net, output, x), expected));
  }
}

TEST_P(Onnx, AConstantMaskHidesTheSameWhetherOrNotItIsCausal) {
  const Tensor x = random_normal({2, 2, 3, 8});
  for (const float corner : {-kInf, 0.0F}) {
    const Tensor mask = Tensor::from_values({0, -kInf, corner, 0, 0, -kInf, 0, 0, 0}, {3, 3});
    OnnxBuilder net;
    const std::string input = net.input("x", x.shape());
    const std::string output = net.node("Attention", {input, input, input, net.constant(mask)});
    EXPECT_TRUE(is_close(result_of(net, output, x.to(device)), attention(x, x, x, {mask}), 1e-5));
  }
}

TEST(OnnxOnAPlannedGpu, ItLaunchesNoMoreThanTheNetworkWrittenByHand) {
  if (!kWithCuda) GTEST_SKIP() << "this build has no CUDA";
  const ScratchFolder folder;
  OnnxModel imported(small_classifier(-1, 1).write(folder.path("net.onnx")));
  WrittenClassifier written;
  const Device gpu = Device::planned("h100");
  const auto kernels_of = [&](Module& model) {
    model.to(gpu);
    Sgd optimizer(model);
    const Tensor images = Tensor::empty({64, 8, 8, 3}, DType::kFloat32, gpu);
    return plan_step(gpu,
                     [&] {
                       optimizer.backward(sum(model(images)));
                       optimizer.step();
                     })
        .kernels.size();
  };
  EXPECT_LE(kernels_of(imported), kernels_of(written));
}

}  // namespace
}  // namespace mezzo
