// Pointwise ops, casts, views and concatenation: what fuses, and that a user cannot tell.

#include "mezzo/framework/graph/codegen.h"
#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/tests/support/fusion_trial.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Graph);

Tensor rotary(const Tensor& x) {
  const Tensor angles = random_normal({x.size(1), 16}).to(x.dtype()).to(x.device());
  const Tensor t = transpose(reshape(x, {x.size(0), x.size(1), -1, 16}), 1, 2);
  return t * angles + concatenate({-slice(t, 3, 8, 16), slice(t, 3, 0, 8)}, 3) * tanh(angles);
}

Tensor shifted_windows(Tensor x) {
  for (const int axis : {1, 2}) x = concatenate({slice(x, axis, 1, 4), slice(x, axis, 0, 1)}, axis);
  return reshape(transpose(reshape(x, {-1, 2, 2, 2, 2, x.size(3)}), 2, 3), {-1, 4, x.size(3)});
}

struct Idiom {
  std::string_view name;
  Shape shape;
  Expression expression;
  // Each way: how many tensors as large as the input its kernels load, and how many they store.
  std::array<int, 4> traffic;
};

const std::vector<Idiom>& idioms() {
  using P = Parts&;
  using X = const Tensor&;
  static const std::vector<Idiom> all = {
      {"rotary embedding", {2, 24, 32}, [](P, X x) { return rotary(x); }, {1, 1, 1, 1}},
      {"interleaved halves",
       {2, 24, 32},
       [](P parts, X x) {
         const Tensor even = slice(x, 2, 0, 32, 2) * parts.leaf({16});
         const Tensor odd = tanh(slice(x, 2, 1, 32, 2)) + slice(x, 2, 8, 24);
         return reshape(stack({-odd, cast(even, x.dtype())}, 3), x.shape()) * x;
       },
       {1, 1, 7, 3}},
      {"SwiGLU",
       {2, 24, 32},
       [](P parts, X x) {
         const Tensor up = parts.linear(x, 32);
         return silu(parts.linear(x, 32)) * up;
       },
       {2, 1, 5, 3}},
      {"shifted windows", {6, 4, 4, 16}, [](P, X x) { return shifted_windows(x); }, {1, 1, 1, 1}},
      {"group norm between a shift and SiLU",
       {3, 6, 6, 16},
       [](P parts, X x) {
         const Tensor shifted = x + cast(parts.leaf({3, 1, 1, 16}), x.dtype());
         return silu(group_norm(shifted, 4, parts.leaf({16}), parts.leaf({16})));
       },
       {2, 1, 4, 1}},
      {"dropout before a sum",
       {2, 24, 32},
       [](P parts, X x) { return x + dropout(parts.linear(x, 32), 0.25F); },
       {2, 1, 3, 2}},
      {"an RMS norm by hand",
       {2, 24, 32},
       [](P parts, X x) {
         return cast(x * rsqrt(mean_along(pow(x, 2), -1, true) + 1e-6F) * parts.leaf({32}), x.dtype());
       },
       {0, 0, 0, 0}},
      {"a layer norm by hand",
       {2, 24, 32},
       [](P parts, X x) {
         const Tensor centred = x - mean_along(x, -1, true);
         const Tensor gain = parts.leaf({32});
         const Tensor y = centred / sqrt(mean_along(centred * centred, -1, true) + 1e-5F) * gain;
         return cast(y + parts.leaf({32}), x.dtype());
       },
       {0, 0, 0, 0}},
      {"a norm by hand that is no op",
       {2, 24, 32},
       [](P parts, X x) {
         return cast(x * rsqrt(mean_along(pow(x, 4), -1, true) + 1e-6F) * parts.leaf({32}), x.dtype());
       },
       {2, 1, 6, 1}},
      {"a scaled ReLU of a sum",
       {2, 24, 32},
       [](P parts, X x) { return parts.linear(relu(x * 3 + tanh(x)) * 0.75F, 32); },
       {1, 1, 3, 1}},
      {"GELU by hand",
       {2, 24, 32},
       [](P, X x) { return x * 0.5F * (tanh((x + x * x * x * 0.044715F) * 0.79788F) + 1); },
       {1, 1, 2, 1}},
      {"upsampling into a concatenation",
       {2, 4, 4, 16},
       [](P parts, X x) {
         const Tensor small = parts.linear(avg_pool2d(x), 16);
         return concatenate({reshape(expand(reshape(small, {2, 2, 1, 2, 1, 16}), {2, 2, 2, 2, 2, 16}), x.shape()), x},
                            3);
       },
       {1, 1, 2, 1}},
      {"two convolutions of an FP32 stream",
       {2, 6, 6, 16},
       [](P parts, X x) {
         const Tensor stream = cast(x, DType::kFloat32) * parts.leaf({16});
         const Tensor wide = conv2d(stream, parts.leaf({8, 3, 3, 16}, 0.1F), {.padding = 1});
         return wide * conv2d(stream, parts.leaf({8, 1, 1, 16}, 0.2F));
       },
       {1, 1, 3, 1}},
      {"a batch norm before a 1x1 convolution with a bias",
       {2, 6, 6, 16},
       [](P parts, X x) {
         return conv2d(parts.batch_norm(x), parts.leaf({24, 1, 1, 16}, 0.2F), {.bias = parts.leaf({24})});
       },
       {0, 0, 0, 0}},
      {"batch norms of a growing stream",
       {2, 6, 6, 16},
       [](P parts, Tensor x) {
         for (int layer = 0; layer < 2; ++layer)
           x = concatenate({x, conv2d(gelu(parts.batch_norm(x)), parts.leaf({8, 1, 1, x.size(3)}, 0.2F))}, 3);
         return x;
       },
       {1, 1, 6, 2}}};
  return all;
}

// Forward, and then backward.
std::array<std::vector<Program>, 2> programs_of(const Idiom& idiom, Precision precision) {
  std::array<std::vector<Program>, 2> programs;
  const PrecisionScope scope(precision);
  const Scoped<std::function<void(const Program&)>> watching(
      program_watcher(), [&](const Program& program) { programs[thread_context().work.backward].push_back(program); });
  Parts parts{Device::cpu()};
  const Tensor y = idiom.expression(parts, parts.linear(parts.leaf(idiom.shape), idiom.shape.back()));
  const Tensor seed = y.clone();
  backward(y, seed);
  return programs;
}

TEST_P(Graph, IdiomsGiveWhatTheyDoOpByOp) {
  const ExecutionOptions variants[] = {{.deterministic = true},
                                       {.deterministic = true, .recompute_above = 0, .recompute_from = 0}};
  for (const Idiom& idiom : idioms()) {
    SCOPED_TRACE(idiom.name);
    for (const Precision precision : supported(device, {Precision::kFp16, Precision::kBf16, Precision::kFp32}))
      FusionTrial{device, precision, idiom.shape}.check(idiom.expression, variants, 2 * tolerance_of(precision));
  }
  for (const KernelChoice& choice : kernel_choices()) EXPECT_NE(choice.problem, kWithoutCompiler) << choice.reason;
}

// A fusion that stops firing changes no result, so only this would show it.
TEST(GraphPlans, IdiomsTakeFewPassesOverMemory) {
  for (const Idiom& idiom : idioms()) {
    const auto programs = programs_of(idiom, Precision::kFp16);
    const int64_t large = numel_of(idiom.shape);
    std::array<int, 4> traffic{};
    for (const size_t way : {0, 1}) {
      for (const Program& program : programs[way]) {
        if (program.count < large) continue;
        std::set<const void*> loaded;
        for (const Program::Value& value : program.values) {
          if (value.tensor.defined() && value.tensor.numel() >= large) loaded.insert(value.tensor.data());
        }
        traffic[2 * way] += std::ssize(loaded);
        traffic[2 * way + 1] += std::ssize(program.stores);
      }
    }
    EXPECT_EQ(traffic, idiom.traffic) << idiom.name;
  }
}

// Each has a part that goes element by element, which must not hold up a kernel on the whole of x.
std::vector<Idiom> idioms_with_a_scattered_part() {
  const auto heads_of = [](const Tensor& x, int64_t which) {
    return select(permute(reshape(x, {2, 24, 3, 2, 32}), {2, 0, 3, 1, 4}), 0, which);
  };
  const Expression cosine_attention = [=](Parts&, const Tensor& x) {
    const auto unit = [](const Tensor& rows) { return rows / sqrt(sum_along(pow(rows, 2), -1, true)); };
    const Tensor gains = require_grad(Tensor::from_values({1.5F, 3}, {2, 1, 1}, DType::kFloat32, x.device()));
    const Tensor scores = matmul(unit(heads_of(x, 0)), transpose(unit(heads_of(x, 1)), 2, 3)) * gains;
    return matmul(softmax(scores), heads_of(x, 2));
  };
  const Expression interleaved_rotary = [=](Parts&, const Tensor& x) {
    const auto rotate = [](const Tensor& t) {
      return t * 0.6F + reshape(stack({-slice(t, 3, 1, 32, 2), slice(t, 3, 0, 32, 2)}, 4), t.shape()) * 0.8F;
    };
    return attention(rotate(heads_of(x, 0)), rotate(heads_of(x, 1)), heads_of(x, 2));
  };
  const Expression transposed_gains = [](Parts& parts, const Tensor& x) {
    const Tensor gains = transpose(parts.linear(parts.leaf({2, 96, 8}), 2), 1, 2);
    return reshape(x, {2, 24, 2, 96}) * reshape(gains, {2, 1, 2, 96});
  };
  return {{"cosine attention", {2, 24, 192}, cosine_attention},
          {"interleaved rotary embedding", {2, 24, 192}, interleaved_rotary},
          {"transposed gains", {2, 24, 192}, transposed_gains}};
}

TEST_P(Graph, AScatteredPartIsComputedApart) {
  const ExecutionOptions as_if_large[] = {{.deterministic = true, .recompute_from = 0}};
  for (const Idiom& idiom : idioms_with_a_scattered_part()) {
    SCOPED_TRACE(idiom.name);
    FusionTrial{device, Precision::kFp16, idiom.shape}.check(idiom.expression, as_if_large,
                                                             2 * tolerance_of(Precision::kFp16));
    const ExecutionScope execution(as_if_large[0]);
    const int64_t large = numel_of(idiom.shape) / 3;
    std::vector<int64_t> packs;
    for (const std::vector<Program>& programs : programs_of(idiom, Precision::kFp16)) {
      for (const Program& program : programs) {
        if (program.count >= large) packs.push_back(program.pack);
      }
    }
    EXPECT_EQ(std::set(packs.begin(), packs.end()), std::set<int64_t>{8});
  }
}

TEST(GraphPlans, TheirKernelsCompileAndADamagedCacheDoesNoHarm) {
  if constexpr (kWithCuda) {
    const ScratchFolder folder;
    const PlanCache cache(folder.path("kernels"));
    std::map<std::string, int> capabilities;
    for (const auto [precision, capability] : {std::pair{Precision::kFp16, 90}, {Precision::kBf16, 75}}) {
      for (const Idiom& idiom : idioms()) {
        for (const std::vector<Program>& programs : programs_of(idiom, precision)) {
          for (const Program& program : programs) capabilities.emplace(generate_cuda(program).source, capability);
        }
      }
    }
    for (const auto& [source, capability] : capabilities)
      EXPECT_TRUE(compile_cuda(Cuda{}, source, capability, cache).starts_with("\177ELF"));
    const std::string source = capabilities.begin()->first;
    const std::string sound = compile_cuda(Cuda{}, source, capabilities[source], cache);
    for (const auto& file : std::filesystem::directory_iterator(folder.path("kernels")))
      std::filesystem::resize_file(file, file.file_size() - 1);
    EXPECT_EQ(compile_cuda(Cuda{}, source, capabilities[source], cache), sound);
  } else {
    GTEST_SKIP() << "this build has no CUDA";
  }
}

// Large enough for several blocks and parts, with every width of pack and both kinds of sums.
TEST_P(Graph, SumsOfPendingValuesAtRaggedSizes) {
  for (const auto& [shape, axis] : {std::pair<Shape, int>{{3, 3001, 24}, 1},
                                    {{700, 1, 1030}, 0},
                                    {{5, 333, 7}, 1},
                                    {{900, 776}, 1},
                                    {{3, 70'001}, 1},
                                    {{40'000, 12}, 1},
                                    {{1'100'000, 2}, 0}}) {
    const Tensor x = require_grad(random_normal(shape).to(DType::kFloat16).to(device));
    const auto run = [&](bool fuse) {
      const ExecutionScope execution({.fuse = fuse});
      return mean_along(abs(x) * 2, axis).values();
    };
    EXPECT_TRUE(is_close_overall(run(true), run(false), tolerance_of(Precision::kFp32)))
        << testing::PrintToString(shape);
  }
}

// Each differs from a norm in one place, and must keep its own meaning.
TEST_P(Graph, WhatOnlyLooksLikeANormStaysAsItIsWritten) {
  using P = Parts&;
  using X = const Tensor&;
  const auto root = [](X squares, int axis = -1) { return rsqrt(mean_along(squares, axis, true) + 1e-3F); };
  const std::vector<Expression> near_norms = {
      [&](P, X x) { return x * root(x * x, 1); },
      [&](P, X x) { return x * root(x.detach() * x.detach()); },
      [&](P, X x) { return x * root(x * x.detach()); },
      [&](P, X x) { return x * root(x * x).detach(); },
      [&](P, X x) { return x / root(x * x); },
      [&](P, X x) { return tanh(x) * root(x * x); },
      [&](P, X x) { return x * root(pow(x - mean_along(x, -1, true), 2)); },
      [&](P, X x) { return (x - mean_along(x, -1, true)) * root(x * x); },
      [&](P, X x) { return (x - mean_along(x, -1, true).detach()) * root(pow(x - mean_along(x, -1, true), 2)); },
      [&](P parts, X x) {
        const Tensor inverse = root(x * x);
        const Tensor normalized = x * inverse;
        return normalized * parts.leaf({16}) + normalized + inverse;
      },
      [&](P parts, X x) {
        const Tensor shifted = x * root(x * x) + parts.leaf({16});
        return shifted * parts.leaf({16});
      }};
  const ExecutionOptions variants[] = {{.deterministic = true}};
  for (const Expression& expression : near_norms) {
    SCOPED_TRACE(&expression - near_norms.data());
    FusionTrial{device, Precision::kFp32, {2, 16, 16}}.check(expression, variants, 1e-4);
  }
}

TEST_P(Graph, AMaskBehindAParameterIsNoOverflow) {
  const PrecisionScope precision(Precision::kFp16);
  const OverflowScope overflows(device);
  Parts parts{device};
  std::vector<float> hidden(16);
  hidden[3] = -kInf;
  const Tensor mask = Tensor::from_values(hidden, {16}, DType::kFloat32, device);
  const Tensor scores = parts.linear(parts.leaf({4, 8}), 16) + cast(parts.leaf({16}) + mask, DType::kFloat16);
  backward(cross_entropy(scores, Tensor::from_labels({0, 1, 2, 4}, device)));
  EXPECT_FALSE(overflows.reader()());
  EXPECT_TRUE(std::ranges::all_of(parts.gradients(), is_finite_throughout));
}

TEST_P(Graph, AWriteReachesWhatItWouldOpByOp) {
  const Tensor x = require_grad(Tensor::from_values({1, 3, 5, 7}, {2, 2}, DType::kFloat32, device));
  const Tensor normed = layer_norm(x);
  const Tensor first = cast(normed, DType::kFloat16);
  const Tensor second = cast(normed, DType::kFloat16);
  first.fill(0);
  EXPECT_TRUE(has_values(first, {0, 0, 0, 0}));
  EXPECT_TRUE(has_values(second, {-1, 1, -1, 1}));

  const Tensor turned = transpose(x, 0, 1);
  const Tensor flat = reshape(turned, {2, 1, 2});
  const Tensor doubled = flat * 2;
  flat.fill(9);
  EXPECT_TRUE(has_values(turned, {9, 9, 9, 9}));
  EXPECT_TRUE(has_values(doubled, {2, 10, 6, 14}));
  EXPECT_TRUE(has_values(x, {1, 3, 5, 7}));
}

TEST_P(Graph, AnOverflowThatNobodyReadsSkipsTheStepAndKeepsTheScale) {
  const std::map<std::string, std::function<Tensor(const Tensor&)>> wasters = {
      {"discarded", [](const Tensor& h) { return (void)(h * 6e4F * 6e4F), h; }},
      {"sliced away", [](const Tensor& h) { return slice(concatenate({h, h * 6e4F * 6e4F}, 1), 1, 0, 8); }}};
  for (const auto& [name, waster] : wasters) {
    for (const bool fuse : {false, true}) {
      const ExecutionScope execution({.fuse = fuse});
      Sequential model(Linear(8, 8), Lambda(waster));
      model.to(device, Precision::kFp16);
      Sgd sgd(model, {.loss_scale = LossScaleOptions{.initial = 8}});
      sgd.backward(mean(model(Tensor::full({4, 8}, 1, DType::kFloat16, device))));
      sgd.step();
      EXPECT_EQ(sgd.status().skipped_steps, 1) << name << fuse;
      EXPECT_EQ(sgd.status().loss_scale, 8) << name << fuse;
    }
  }
}

TEST_P(Graph, SynchronizeRunsWhatIsPending) {
  Sequential model(Linear(8, 8), Lambda(tanh));
  model.to(device);
  const Tensor y = model(Tensor::zeros({2, 8}, DType::kFloat32, device));
  EXPECT_NE(node_of(y), nullptr);
  synchronize(device);
  EXPECT_EQ(node_of(y), nullptr);
}

TEST_P(Graph, AnOpKeepsTheOptionsThatItWasCalledUnder) {
  const Tensor x = require_grad(Tensor::zeros({8}, DType::kFloat32, device));
  const Tensor y = [&] {
    const ExecutionScope execution({.deterministic = true});
    return tanh(x * 2);
  }();
  std::vector<bool> seen;
  const Scoped<std::function<void(const Program&)>> watching(
      program_watcher(), [&](const Program&) { seen.push_back(execution().deterministic); });
  y.values();
  EXPECT_EQ(seen, std::vector{true});
}

TEST_P(Graph, ALongChainIsCutIntoKernels) {
  const Tensor x = require_grad(Tensor::full({8}, 1, DType::kFloat32, device));
  Tensor y = x;
  for (int i = 0; i < 5000; ++i) y = y + x;
  backward(sum(y));
  EXPECT_TRUE(has_values(y, std::vector<float>(8, 5001)));
  EXPECT_TRUE(has_values(grad(x), std::vector<float>(8, 5001)));
}

TEST_P(Graph, GroupNormOfConstantOffsetAndHugeGroups) {
  std::vector<float> values;
  for (int pixel = 0; pixel < 300; ++pixel) {
    const float sign = pixel % 2 == 0 ? 1 : -1;
    values.insert(values.end(), {1234.567F, 1e5F + sign, sign * 1e30F});
  }
  const Tensor y = group_norm(Tensor::from_values(values, {1, 300, 3}, DType::kFloat32, device), 3);
  EXPECT_TRUE(is_close(slice(y, 1, 0, 2), Tensor::from_values({0, 1, 1, 0, -1, -1}, {1, 2, 3}), 1e-4));
}

}  // namespace
}  // namespace mezzo
