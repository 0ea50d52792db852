// Fusions meet in ways that no list of cases foresees, so seeded random networks are held against their unfused selves.

#include <random>
#include <set>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/tests/support/parts.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(RandomNetworks);

// `earlier` is some result so far of x's shape, perhaps x itself.
struct LinkInputs {
  Parts& parts;
  Tensor x;
  Tensor earlier;

  int64_t width() const { return x.size(-1); }
  Tensor vector() const { return cast(parts.leaf({width()}), x.dtype()); }
  Tensor constant(const Shape& shape, float value) const {
    return Tensor::full(shape, value, DType::kFloat32, x.device());
  }
  // It hides the second of that many.
  Tensor mask(int64_t length) const {
    std::vector<float> values(length);
    if (length > 1) values[1] = -kInf;
    return Tensor::from_values(values, {length}, DType::kFloat32, x.device());
  }
  Tensor ids(int64_t count) const {
    std::vector<int32_t> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<int32_t>(i * 5 % width());
    return Tensor::from_labels(values, x.device());
  }
  Tensor tokens() const { return reshape(x, {x.size(0), -1, width()}); }
};

struct Link {
  std::string_view name;
  Tensor (*apply)(const LinkInputs&);
};

Tensor attention_by_hand(const LinkInputs& in) {
  const Tensor x = in.parts.linear(in.tokens(), in.width());
  const Tensor scores = matmul(x, transpose(in.tokens(), 1, 2)) / static_cast<float>(in.width());
  return reshape(matmul(softmax(scores + in.mask(x.size(1))), x), in.x.shape());
}

Tensor recurrence(const LinkInputs& in) {
  const Tensor of_input = in.parts.leaf({4 * in.width(), in.width()}, 0.2F);
  const Tensor rows = reshape(in.x, {-1, in.x.size(2), in.width()});
  return reshape(lstm(rows, {of_input, in.parts.leaf(of_input.shape(), 0.2F)}).output, in.x.shape());
}

// The sum has read the zeros before they are overwritten.
Tensor written_in_place(const LinkInputs& in) {
  const Tensor spare = Tensor::zeros(in.x.shape(), in.x.dtype(), in.x.device());
  const Tensor before = in.x + spare;
  spare.copy_from(in.earlier);
  return before + spare;
}

// In the order in which networks mostly have them.
const std::vector<std::vector<Link>>& links_by_kind() {
  using In = const LinkInputs&;
  static const std::vector<std::vector<Link>> kinds = {
      {{"linear", [](In in) { return in.parts.linear(in.x, in.width()); }},
       {"frozen linear", [](In in) { return linear(in.x, in.parts.leaf({in.width(), in.width()}, 0.2F).detach()); }},
       {"matmul", [](In in) { return matmul(in.x, in.parts.leaf({in.width(), in.width()}, 0.2F)); }},
       {"conv", [](In in) { return in.parts.conv(in.x); }},
       {"conv 1x1", [](In in) { return in.parts.conv(in.x, 1); }},
       {"depthwise", [](In in) { return in.parts.depthwise(in.x, 3, 1); }},
       {"strided depthwise", [](In in) { return in.parts.depthwise(in.x, 5, 2); }},
       {"attention by hand", attention_by_hand},
       {"lstm", recurrence},
       {"masked attention",
        [](In in) {
          const Tensor projected = in.parts.linear(in.tokens(), 3 * in.width());
          return reshape(self_attention(projected, 2, {in.mask(projected.size(1)), true}), in.x.shape());
        }},
       {"attention",
        [](In in) { return reshape(self_attention(in.parts.linear(in.tokens(), 3 * in.width()), 1), in.x.shape()); }}},
      {{"batch_norm", [](In in) { return in.parts.batch_norm(in.x); }},
       {"frozen batch_norm",
        [](In in) {
          return in.parts.batch_norm(in.x, {false, in.constant({in.width()}, 0.5F), in.constant({in.width()}, 2)});
        }},
       {"layer_norm", [](In in) { return in.parts.layer_norm(in.x); }},
       {"group_norm", [](In in) { return group_norm(in.x, 2, in.parts.leaf({in.width()})); }},
       {"l2_normalize", [](In in) { return l2_normalize(in.x, 0.01F); }},
       {"norm by hand", [](In in) { return in.x * rsqrt(mean_along(pow(in.x, 2), -1, true) + 1e-3F) * in.vector(); }},
       {"softmax", [](In in) { return softmax(in.x + in.mask(in.width())) * 4; }},
       {"masked_softmax", [](In in) { return masked_softmax(in.x, in.mask(in.width())) * 4; }},
       {"log_softmax", [](In in) { return log_softmax(in.x); }},
       {"rms_norm", [](In in) { return rms_norm(in.x, in.parts.leaf({in.width()})); }}},
      {{"relu", [](In in) { return relu(in.x); }},
       {"gelu", [](In in) { return gelu(in.x); }},
       {"gelu_tanh", [](In in) { return gelu_tanh(in.x); }},
       {"silu", [](In in) { return silu(in.x); }},
       {"hard_swish", [](In in) { return hard_swish(in.x); }},
       {"relu6", [](In in) { return relu6(in.x); }}},
      {{"shift", [](In in) { return in.x + in.vector(); }},
       {"gain", [](In in) { return in.vector() * in.x; }},
       {"fp32 gain", [](In in) { return in.x * in.parts.leaf({in.width()}); }},
       {"drop_path", [](In in) { return drop_path(in.x, 0.25F); }},
       {"squeeze_and_excite", [](In in) { return in.parts.squeeze_and_excite(in.x); }},
       {"max_pool", [](In in) { return max_pool2d(in.x, {3, 2, 1}); }},
       {"avg_pool", [](In in) { return avg_pool2d(in.x, {3, 1, 1}); }},
       {"dropout", [](In in) { return dropout(in.x, 0.25F); }},
       {"max", [](In in) { return in.x - max_along(in.x, 1, true); }},
       {"sums", [](In in) { return in.x + sum_along(in.x, 2, true) * 0.1F - mean(in.x); }},
       {"embedding",
        [](In in) { return in.x + embedding(in.ids(in.x.size(2)), in.parts.leaf({in.width(), in.width()})); }},
       {"overflow", [](In in) { return in.width() != 12 ? in.x : tanh(cast(in.x, DType::kFloat16) * 1e9F); }},
       {"transpose", [](In in) { return transpose(in.x, 1, 2); }},
       {"reshape", [](In in) { return reshape(in.tokens(), in.x.shape()); }},
       {"slices", [](In in) { return concatenate({slice(in.x, -1, 8, in.width()), slice(in.x, -1, 0, 8)}, -1); }}},
      {{"add", [](In in) { return in.x + in.earlier; }},
       {"add to", [](In in) { return in.earlier + in.x; }},
       {"add detached", [](In in) { return in.x + in.earlier.detach(); }},
       {"add a norm", [](In in) { return in.x + in.parts.batch_norm(in.earlier); }},
       {"write in place", written_in_place},
       {"where",
        [](In in) { return where(in.constant({in.width()}, 1) <= in.mask(in.width()) + 1, in.x, in.earlier); }},
       {"losses",
        [](In in) {
          const Tensor rows = reshape(in.x, {-1, in.width()});
          const Tensor of_classes = cross_entropy(rows, in.ids(rows.size(0)));
          return in.x + (of_classes + binary_cross_entropy_with_logits(in.x, sigmoid(in.earlier))) * 0.1F +
                 tanh(mse_loss(in.x, in.earlier));
        }},
       {"gate", [](In in) { return in.x * sigmoid(in.earlier); }}}};
  return kinds;
}

struct RandomNetwork {
  explicit RandomNetwork(uint64_t of_seed) : seed(of_seed) {
    std::mt19937 random(seed);
    width = std::array{16, 16, 64, 12}[random() % 4];
    for (int block = 0; block < 3; ++block) {
      std::vector<std::vector<Link>> kinds = links_by_kind();
      if (random() % 2 == 0) std::swap(kinds[2], kinds[1 + random() % (kinds.size() - 1)]);
      for (const std::vector<Link>& kind : kinds) {
        if (random() % 8 < 5) links.push_back(kind[random() % kind.size()]);
      }
    }
  }

  std::string description() const {
    std::string text = "seed " + std::to_string(seed) + ", width " + std::to_string(width);
    for (const Link& link : links) text += ", " + std::string(link.name);
    return text;
  }

  // Each gradient, and then the result; nothing if one overflowed.
  std::vector<std::vector<float>> run(Device device, Precision precision, const ExecutionOptions& options,
                                      uint64_t draw) const {
    manual_seed(seed + 1000 * draw);
    std::mt19937 random(seed);
    const ExecutionScope execution(options);
    const PrecisionScope scope(precision);
    const OverflowScope overflows(device);
    Parts parts{device};
    Tensors results = {parts.linear(parts.leaf({5, 11, 11, width}), width)};
    for (const Link& link : links) {
      const Tensor x = results.back();
      std::erase_if(results, [&](const Tensor& result) { return result.shape() != x.shape(); });
      results.push_back(link.apply({parts, x, results[random() % results.size()]}));
    }
    const Tensor y = std::exchange(results, {}).back();
    backward(y, random_normal(y.shape()).to(y.dtype()).to(device));
    std::vector<std::vector<float>> all = parts.gradients();
    all.push_back(y.values());
    if (overflows.reader()() || !std::ranges::all_of(all, is_finite_throughout)) all.clear();
    return all;
  }

  uint64_t seed;
  int64_t width;
  std::vector<Link> links;
};

// For each tensor, summed over some draws of the numbers.
struct Distances {
  // False if it overflows: on purpose, or where the norm of a dead channel divides by the root of its epsilon.
  bool add_draw(const RandomNetwork& network, Device device, uint64_t draw) {
    const ExecutionOptions unfused{.deterministic = true, .fuse = false};
    ExecutionOptions fused{.deterministic = true};
    if (network.seed % 2 == 0) fused.recompute_above = fused.recompute_from = 0;
    const auto exact = network.run(device, Precision::kFp32, unfused, draw);
    const auto expected = network.run(device, Precision::kFp16, unfused, draw);
    const auto actual = network.run(device, Precision::kFp16, fused, draw);
    EXPECT_EQ(actual.empty(), expected.empty());
    if (actual.empty() || expected.empty()) return false;
    found.resize(expected.size());
    allowed.resize(expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      // Some gradients are nothing but rounding, such as a bias's before a batch norm. FP32 shows how large that is.
      const double size = distance_between(expected[i], std::vector<float>(expected[i].size()));
      allowed[i] += 0.03 * size + 4 * distance_between(expected[i], exact.at(i));
      found[i] += distance_between(actual.at(i), expected[i]);
    }
    return true;
  }

  std::vector<double> found;
  std::vector<double> allowed;
};

TEST_P(RandomNetworks, FusingChangesNoTensorByMoreThanItsRounding) {
  int overflowed = 0;
  int in_doubt = 0;
  for (uint64_t seed = 0; seed < 250; ++seed) {
    const RandomNetwork network(seed);
    SCOPED_TRACE(network.description());
    Distances sums;
    overflowed += sums.add_draw(network, device, 0) ? 0 : 1;
    // A rounding that changes a max-pool's winner costs far more than the others, so one draw can show too few of them.
    if (!std::ranges::equal(sums.found, sums.allowed, std::less_equal())) {
      ++in_doubt;
      for (uint64_t draw = 1; draw < 4; ++draw) sums.add_draw(network, device, draw);
    }
    for (size_t i = 0; i < sums.found.size(); ++i) EXPECT_LE(sums.found[i], sums.allowed[i]) << "tensor " << i;
  }
  EXPECT_GT(overflowed, 0);
  EXPECT_LE(overflowed, 20);
  EXPECT_LE(in_doubt, 4);
}

// A plan computes nothing, but it takes every choice that a GPU's host code makes.
TEST(RandomPlans, EveryNetworkCanBePlanned) {
  if (!kWithCuda) GTEST_SKIP() << "this build has no CUDA";
  struct Matches final : WorkWatcher {
    void begin() override {}
    void end() override {}
    void touch(const void*, int64_t) override {}
    void note(WorkNote) override {}
    void match(std::string_view pattern) override { all.emplace(pattern); }
    std::set<std::string> all;
  } matches;
  const Scoped<WorkWatcher*> watching(thread_context().watcher, &matches);
  for (uint64_t seed = 0; seed < 250; ++seed) {
    const RandomNetwork network(seed);
    const Device device = Device::planned(seed % 4 == 0 ? "t4" : "h100");
    EXPECT_NO_THROW(network.run(device, Precision::kFp16, {.recompute_above = 0, .recompute_from = 0}, 0))
        << network.description();
  }
  // No benchmark's plan has these.
  const PrecisionScope precision(Precision::kFp16);
  Parts parts{Device::planned("h100")};
  const Tensor grouped = conv2d(parts.leaf({4, 64, 64, 16}), parts.leaf({16, 1, 1, 8}), {.groups = 2});
  relu(grouped + 1) * 0.5F;
  for (const char* pattern : {"batch_norm + drop_path", "conv2d of few groups", "relu + scale"})
    EXPECT_TRUE(matches.all.contains(pattern)) << pattern;
}

}  // namespace
}  // namespace mezzo
