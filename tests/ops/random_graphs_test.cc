// Seeded random programs of light ops, with masks, writes in place and overflows, against their unfused selves.

#include <random>

#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/tests/support/parts.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(RandomGraphs);

// Each move makes a tensor of the program's one shape from two that it has.
struct MoveInputs {
  int64_t below(int64_t limit) const { return static_cast<int64_t>(random() % limit); }
  int axis() const { return static_cast<int>(below(x.rank())); }
  // x's shape with some axes of size 1.
  Shape thinner() const {
    Shape shape = x.shape();
    for (int64_t& size : shape) size = below(2) == 0 ? 1 : size;
    return shape;
  }

  Parts& parts;
  std::mt19937& random;
  Tensor x;
  Tensor y;
};

Tensor rolled(const MoveInputs& in) {
  const int axis = in.axis();
  const int64_t by = in.below(2) == 0 ? in.x.size(axis) / 2 : in.below(in.x.size(axis));
  return concatenate({slice(in.x, axis, by, in.x.size(axis)), slice(in.y, axis, 0, by)}, axis);
}

Tensor shuffled(const MoveInputs& in) {
  const int first = in.axis();
  return reshape(transpose(in.x, first, in.axis()), in.x.shape());
}

// Of halves that are each either every other element or a run of them.
Tensor interleaved(const MoveInputs& in) {
  const int64_t length = in.x.size(-1);
  if (length % 2 != 0) return in.x;
  const auto half_of = [&](const Tensor& x) {
    const int64_t first = in.below(2);
    return in.below(3) > 0 ? slice(x, -1, first, length, 2)
                           : slice(x, -1, first * length / 2, (first + 1) * length / 2);
  };
  const Tensor even = tanh(half_of(in.x));
  return reshape(stack({cast(even, in.y.dtype()), half_of(in.y)}, -1), in.x.shape());
}

Tensor masked(const MoveInputs& in) {
  const Tensor mask = log(random_normal({in.x.size(-1)}).to(in.x.device()) > 0);
  return sigmoid(in.x + cast(mask, in.x.dtype()));
}

Tensor overwritten(const MoveInputs& in) {
  const Tensor spare = transpose(in.x.detach() * 2, 0, 0);
  Tensor before = in.x + spare;
  reshape(spare, {-1}).fill(1);
  return before + spare;
}

const std::map<std::string, Tensor (*)(const MoveInputs&)>& moves() {
  using In = const MoveInputs&;
  static const std::map<std::string, Tensor (*)(In)> all = {
      {"add", [](In in) { return in.x + in.y; }},
      {"subtract", [](In in) { return in.x - in.y; }},
      {"multiply", [](In in) { return in.x * in.y; }},
      {"divide", [](In in) { return in.x / (abs(in.y) + 1); }},
      {"constants", [](In in) { return 1 - in.x / 3 * 2; }},
      {"shift", [](In in) { return in.x + cast(in.parts.leaf(in.thinner()), in.x.dtype()); }},
      {"gain", [](In in) { return in.parts.leaf(in.thinner()) * in.x; }},
      {"relu", [](In in) { return relu(in.x) + leaky_relu(in.y, 0.1F); }},
      {"gelu", [](In in) { return gelu(in.x) * gelu_tanh(in.y); }},
      {"silu", [](In in) { return silu(in.x); }},
      {"hard", [](In in) { return hard_swish(in.x) + hard_sigmoid(in.y) - relu6(in.x); }},
      {"exp", [](In in) { return log(exp(tanh(in.x)) + 1); }},
      {"roots", [](In in) { return sqrt(abs(in.x) + 1) * rsqrt(pow(in.y, 2) + 1); }},
      {"pow", [](In in) { return pow(sigmoid(in.x) + 1, tanh(in.y)); }},
      {"clamp", [](In in) { return clamp(in.x, -1, 2); }},
      {"extremes", [](In in) { return maximum(in.x, in.y * 0.5F) - minimum(in.y, -in.x); }},
      {"where", [](In in) { return where(in.x < in.y, in.x, in.y * 2); }},
      {"narrow", [](In in) { return cast(in.x, DType::kFloat16); }},
      {"widen", [](In in) { return cast(in.x, DType::kFloat32); }},
      {"dropout", [](In in) { return dropout(in.x, 0.25F); }},
      {"drop_path", [](In in) { return drop_path(in.x, 0.25F); }},
      {"interleave", interleaved},
      {"roll", rolled},
      {"shuffle", shuffled},
      {"repeat", [](In in) { return expand(slice(in.x, in.axis(), 0, 1), in.x.shape()); }},
      {"centre", [](In in) { return in.x - mean_along(in.y, in.axis(), true); }},
      {"linear", [](In in) { return in.parts.linear(in.x, in.x.size(-1)); }},
      {"layer_norm", [](In in) { return in.parts.layer_norm(in.x + in.parts.linear(in.y, in.x.size(-1))); }},
      {"group_norm",
       [](In in) { return group_norm(in.x + in.parts.leaf(in.x.shape()), 1, in.parts.leaf({in.x.size(-1)})); }},
      {"mask", masked},
      {"overwrite", overwritten},
      {"hidden overflow",
       [](In in) { return in.below(3) > 0 ? in.x : tanh(cast(abs(in.x) + 2, DType::kFloat16) * 6e4F); }},
      {"discarded overflow", [](In in) { return in.below(3) > 0 ? in.x : ((void)exp(abs(in.y) + 99), in.x); }}};
  return all;
}

struct GraphOutcome {
  std::string description;
  std::vector<std::vector<float>> tensors;
  bool overflowed = false;
};

GraphOutcome run_graph(uint64_t seed, Device device, bool fuse) {
  manual_seed(seed);
  std::mt19937 random(seed);
  const ExecutionScope execution({.deterministic = true, .fuse = fuse, .recompute_above = 0, .recompute_from = 0});
  const PrecisionScope precision(Precision::kFp16);
  const OverflowScope overflows(device);
  Parts parts{device};
  const Shape shape = std::vector<Shape>{{4, 6, 16}, {3, 5, 7}, {2, 8, 2, 12}, {40, 48}}[random() % 4];
  Tensors results = {parts.linear(parts.leaf(shape), shape.back())};
  GraphOutcome outcome{"seed " + std::to_string(seed)};
  for (int i = 0; i < 7; ++i) {
    const auto& [name, move] = *std::next(moves().begin(), random() % moves().size());
    outcome.description += ", " + name;
    const Tensor other = results[random() % results.size()];
    results.push_back(move({parts, random, results.back(), other}));
    if (random() % 2 == 0) results.erase(results.begin() + random() % (results.size() - 1));
  }
  backward(results.back(), random_normal(shape).to(results.back().dtype()).to(device));
  outcome.tensors = parts.gradients();
  for (const Tensor& result : results) outcome.tensors.push_back(result.values());
  outcome.overflowed = overflows.reader()();
  return outcome;
}

// On a GPU, each program has some kernels to compile.
TEST_P(RandomGraphs, FusingChangesNoTensorAndNoOverflow) {
  int overflowed = 0;
  const int count = device.is_cuda() ? 25 : 600;
  for (int seed = 0; seed < count; ++seed) {
    const GraphOutcome expected = run_graph(seed, device, false);
    const GraphOutcome actual = run_graph(seed, device, true);
    SCOPED_TRACE(expected.description);
    EXPECT_EQ(actual.overflowed, expected.overflowed);
    overflowed += expected.overflowed ? 1 : 0;
    for (size_t i = 0; i < expected.tensors.size(); ++i) {
      if (expected.overflowed) {
        EXPECT_EQ(is_finite_throughout(actual.tensors.at(i)), is_finite_throughout(expected.tensors[i]))
            << "tensor " << i;
      } else {
        EXPECT_TRUE(is_close_overall(actual.tensors.at(i), expected.tensors[i], tolerance_of(Precision::kFp16)))
            << "tensor " << i;
      }
    }
  }
  EXPECT_GT(overflowed, 0);
  EXPECT_LT(overflowed, count / 3);
}

}  // namespace
}  // namespace mezzo
