// No op hides an overflow from the step's decision.

#include <random>
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/tests/support/on_device_and_path.h"

namespace mezzo {
namespace {

MEZZO_PATH_SUITE(Seen);

const Shape kShape = {2, 2, 2, 8};

// Ways to overflow one value, and every public op as its next reader. Both take FP16 values from 0.5 to 3.
class Kit {
 public:
  using Function = std::function<Tensor(const Tensor&)>;

  explicit Kit(Device device) : device_(device) {
    std::vector<float> doubling(64);
    for (size_t i = 0; i < 64; i += 9) doubling[i] = 2;
    twice = Tensor::from_values(doubling, {8, 8}, DType::kFloat16, device);
  }

  // With a sign of 0, nothing overflows.
  void aim(size_t element, float sign) const {
    std::vector<float> values(64);
    values[element] = sign;
    hot.copy_from(Tensor::from_values(values, kShape, DType::kFloat16));
  }

  Tensor spiked(const Tensor& h) const { return h + hot * 40'000; }
  Tensor shift() const { return sum_along(reshape(hot, {-1, 8}), 0) * 1e5F + 2; }
  Tensor doubled(const Tensor& h) const { return conv2d(h, reshape(twice, {8, 1, 1, 8})); }
  static Tensor learned(const Tensor& h, const Tensor& vector) { return vector + mean(h) * 0; }
  static Tensor rows(const Tensor& h) { return reshape(h, {8, 8}); }

 private:
  Device device_;

 public:
  Tensor hot = Tensor::zeros(kShape, DType::kFloat16, device_);
  Tensor twice;
  Tensor tame = Tensor::full(kShape, 1, DType::kFloat16, device_);
  Tensor gain = Tensor::full({8}, 0.25F, DType::kFloat32, device_);
  Tensor running = Tensor::full({8}, 1, DType::kFloat32, device_);
  Tensor ids = Tensor::from_labels({0, 1, 2, 3, 4, 5, 6, 7}, device_);
  Tensor ignored = Tensor::from_labels({0, -1, -1, -1, -1, -1, -1, -1}, device_);
  Tensor gates = Tensor::full({8, 8}, 0.1F, DType::kFloat16, device_);
  Tensor mask =
      Tensor::from_values({0, -kInf, -kInf, -kInf, -kInf, -kInf, -kInf, -kInf}, {8}, DType::kFloat32, device_);

  std::map<std::string, Function> makers = {
      {"add", [&](const Tensor& h) { return spiked(spiked(h)); }},
      {"scale", [&](const Tensor& h) { return spiked(h) * 2; }},
      {"multiply", [&](const Tensor& h) { return spiked(h) * (tame * 2); }},
      {"divide", [&](const Tensor& h) { return h / (tame - abs(hot)); }},
      {"cast", [&](const Tensor& h) { return cast(h + cast(hot, DType::kFloat32) * 1e5F, DType::kFloat16); }},
      {"linear", [&](const Tensor& h) { return linear(spiked(h), twice); }},
      {"linear's bias", [&](const Tensor& h) { return linear(h + hot * 30'000, twice, (shift() - 2) * 0.3F); }},
      {"a product's shift",
       [&](const Tensor& h) {
         return linear(h + hot * 30'000, twice) + cast(learned(h, (shift() - 2) * 0.3F), DType::kFloat16);
       }},
      {"a product's gain",
       [&](const Tensor& h) { return linear(h + hot * 30'000, twice) * cast(learned(h, gain * 8), DType::kFloat16); }},
      {"a product's residual", [&](const Tensor& h) { return linear(h + hot * 30'000, twice) + spiked(h); }},
      {"an FP32 stream's cast",
       [&](const Tensor& h) {
         return cast(h + linear(h + hot * 30'000, twice) * learned(h, gain * 8), DType::kFloat16);
       }},
      {"an FP32 norm's cast",
       [&](const Tensor& h) { return cast(layer_norm(cast(h, DType::kFloat32), gain, shift()), DType::kFloat16); }},
      {"a gain for each sample",
       [&](const Tensor& h) { return spiked(h) * Tensor::full({2, 1, 1, 8}, 2, DType::kFloat16, h.device()); }},
      {"matmul", [&](const Tensor& h) { return matmul(spiked(h), twice); }},
      {"conv2d", [&](const Tensor& h) { return doubled(spiked(h)); }},
      {"batch_norm", [&](const Tensor& h) { return batch_norm(doubled(h), gain, shift()); }},
      {"batch_norm and add",
       [&](const Tensor& h) { return batch_norm(h, gain, (shift() - 2) * 0.4F + 2) + spiked(h); }},
      {"frozen batch_norm", [&](const Tensor& h) { return batch_norm(h, gain, shift(), {false, running, running}); }},
      {"layer_norm", [&](const Tensor& h) { return layer_norm(h, gain, shift()); }},
      {"group_norm", [&](const Tensor& h) { return group_norm(h, 2, gain, shift()); }},
      {"embedding",
       [&](const Tensor& h) {
         const PrecisionScope half(Precision::kFp16);
         return reshape(embedding(ids, rows(h + cast(hot, DType::kFloat32) * 1e5F)), kShape);
       }},
  };

  std::map<std::string, Function> readers = {
      {"add", [&](const Tensor& h) { return h + tame; }},
      {"subtract", [&](const Tensor& h) { return tame - h; }},
      {"multiply", [&](const Tensor& h) { return h * gain; }},
      {"divide", [&](const Tensor& h) { return tame / h; }},
      {"scale", [](const Tensor& h) { return h * 0.5F + 1; }},
      {"cast", [](const Tensor& h) { return tanh(cast(h, DType::kBFloat16)); }},
      {"relu", relu},
      {"relu and conv2d", [&](const Tensor& h) { return doubled(relu(h)); }},
      {"add and relu", [&](const Tensor& h) { return relu(h + tame); }},
      {"relu and max_pool", [](const Tensor& h) { return max_pool2d(relu(h)); }},
      {"hard_swish and a depthwise filter",
       [&](const Tensor& h) {
         return conv2d(hard_swish(h), expand(reshape(gain, {8, 1, 1, 1}), {8, 3, 3, 1}),
                       {.stride = 2, .padding = 1, .groups = 8});
       }},
      {"a gain for each sample", [&](const Tensor& h) { return slice(slice(tame, 1, 0, 1), 2, 0, 1) * h; }},
      {"addend", [&](const Tensor& h) { return relu(batch_norm(tame, gain, gain) + h); }},
      {"gelu", gelu},
      {"gelu_tanh", gelu_tanh},
      {"relu6", relu6},
      {"hard_swish", hard_swish},
      {"hard_sigmoid", hard_sigmoid},
      {"silu", silu},
      {"sigmoid", sigmoid},
      {"softmax", softmax},
      {"log_softmax", log_softmax},
      {"sum", sum},
      {"mean", mean},
      {"global_avg_pool", global_avg_pool},
      {"leaky_relu", [](const Tensor& h) { return leaky_relu(h); }},
      {"tanh", [](const Tensor& h) { return tanh(h); }},
      {"exp", [](const Tensor& h) { return exp(h); }},
      {"log", [](const Tensor& h) { return log(h); }},
      {"sqrt", [](const Tensor& h) { return sqrt(h); }},
      {"rsqrt", [](const Tensor& h) { return rsqrt(h); }},
      {"abs", [](const Tensor& h) { return abs(h); }},
      {"pow", [](const Tensor& h) { return pow(h, -2); }},
      {"exponent", [&](const Tensor& h) { return pow(tame, h); }},
      {"clamp", [](const Tensor& h) { return clamp(h, 0, 2); }},
      {"maximum", [&](const Tensor& h) { return maximum(tame, h); }},
      {"minimum", [&](const Tensor& h) { return minimum(h, tame); }},
      {"comparison", [&](const Tensor& h) { return h < tame; }},
      {"is_equal", [&](const Tensor& h) { return is_equal(tame, h); }},
      {"where", [&](const Tensor& h) { return where(tame, tame, h); }},
      {"condition", [&](const Tensor& h) { return where(h, tame, 0); }},
      {"mse_loss", [&](const Tensor& h) { return mse_loss(h, tame); }},
      {"binary_cross_entropy", [&](const Tensor& h) { return binary_cross_entropy_with_logits(h, tame); }},
      {"cross_entropy", [&](const Tensor& h) { return cross_entropy(rows(h), ignored); }},
      {"masked_softmax", [&](const Tensor& h) { return masked_softmax(h, mask); }},
      {"a mask by hand", [&](const Tensor& h) { return softmax(h + mask); }},
      {"sum_along", [](const Tensor& h) { return sum_along(h, 1); }},
      {"mean_along", [](const Tensor& h) { return mean_along(h, -1); }},
      {"max_along", [](const Tensor& h) { return max_along(h, -1); }},
      {"argmax", [&](const Tensor& h) { return embedding(argmax(h), twice); }},
      {"layer_norm", [](const Tensor& h) { return layer_norm(h); }},
      {"rms_norm", [](const Tensor& h) { return rms_norm(h); }},
      {"l2_normalize", [](const Tensor& h) { return l2_normalize(h); }},
      {"group_norm", [](const Tensor& h) { return group_norm(h, 2); }},
      {"batch_norm", [&](const Tensor& h) { return relu(batch_norm(h, gain, gain)); }},
      {"frozen batch_norm",
       [&](const Tensor& h) { return relu(batch_norm(h, gain, gain, {false, running, running})); }},
      {"max_pool", [](const Tensor& h) { return max_pool2d(h); }},
      {"max_pool that leaves some out", [](const Tensor& h) { return max_pool2d(h, {1, 2}); }},
      {"avg_pool that leaves some out", [](const Tensor& h) { return avg_pool2d(h, {1, 2}); }},
      {"conv2d that leaves some out",
       [&](const Tensor& h) { return conv2d(h, reshape(twice, {8, 1, 1, 8}), {.stride = 2}); }},
      {"linear", [&](const Tensor& h) { return linear(h, twice); }},
      {"matmul", [](const Tensor& h) { return matmul(rows(h), rows(h)); }},
      {"attention's keys", [&](const Tensor& h) { return attention(tame, h, tame, {.causal = true}); }},
      {"attention's values", [&](const Tensor& h) { return attention(tame, tame, h, {.causal = true}); }},
      {"lstm", [&](const Tensor& h) { return lstm(reshape(h, {2, 4, 8}), {gates, slice(gates, 1, 0, 2)}).output; }},
      {"embedding", [&](const Tensor& h) { return embedding(ids.view({1}), rows(h)); }},
      {"dropout", [](const Tensor& h) { return dropout(h, 0.9F); }},
      {"drop_path", [](const Tensor& h) { return drop_path(h, 0.9F); }},
      {"permute", [](const Tensor& h) { return permute(h, {3, 2, 1, 0}); }},
      {"slice", [](const Tensor& h) { return slice(h, -1, 0, 1); }},
      {"select", [](const Tensor& h) { return select(h, 0, 0); }},
      {"concatenate", [&](const Tensor& h) { return concatenate({tame, h}, 1); }},
      {"expand", [](const Tensor& h) { return expand(h, {2, 2, 2, 2, 8}); }},
      {"detach", [](const Tensor& h) { return h.detach(); }},
      {"an op of one's own",
       [&](const Tensor& h) {
         h.data<const void>();  // as its kernel would
         return record("own", tame.clone(), {h}, [&](Gradients& all) { all.set(0, tame * 0); });
       }},
  };

  // The identity, whose gradient overflows at one element.
  Tensor spoil_gradient(const Tensor& y) const {
    return record("spoil", y.detach(), {y}, [this](Gradients& gradients) {
      const Tensor& passed = gradients.of_output();
      const Tensor spike = slice(reshape(hot, {-1}), 0, 0, std::min<int64_t>(passed.numel(), 64)) * 40'000 * 2;
      const Tensor rest = Tensor::zeros({passed.numel() - spike.numel()}, DType::kFloat16, device_);
      gradients.set(0, passed + reshape(concatenate({spike, rest}, 0), passed.shape()));
    });
  }
};

// Each layer's result is squashed, so that nothing but the flag can tell of an overflow in forward.
class Network : public Module {
 public:
  explicit Network(std::vector<Kit::Function> layers) : layers_(std::move(layers)) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor base = sigmoid(first_(x)) + 0.5F;
    Tensor h = base;
    for (const Kit::Function& layer : layers_) h = cast((h + base + mean(sigmoid(layer(h)))) / 2, DType::kFloat16);
    return h;
  }

  Linear& first_ = add("first", Linear(8, 8));
  std::vector<Kit::Function> layers_;
};

using MakeStep = std::function<std::function<void()>(std::function<void()>)>;

testing::AssertionResult skips_only_when_aimed(const Kit& kit, const std::vector<Kit::Function>& layers, size_t element,
                                               const MakeStep& as_step) {
  Network model(layers);
  model.to(kit.hot.device());
  Sgd sgd(model, {.lr = 1e-3F, .loss_scale = LossScaleOptions::fixed(1)});
  const Tensor x = random_normal(kShape).to(model.device());
  const auto step = as_step([&] {
    sgd.backward(mean(model(x)));
    sgd.step();
  });
  for (const float sign : {0.0F, 0.0F, -1.0F, 0.0F, 1.0F}) {
    kit.aim(element, sign);
    if (static_cast<bool>(skips_step(sgd, step)) != (sign != 0))
      return testing::AssertionFailure() << "wrong at sign " << sign;
  }
  return all_finite(model);
}

TEST_P(Seen, EveryOpAsTheFirstReaderOfAProduct) {
  const ExecutionScope execution({.deterministic = true});
  const Kit kit(device);
  for (const auto& [name, reader] : kit.readers) {
    for (const char* maker : {"linear", "conv2d", "batch_norm", "a product's residual"}) {
      const Kit::Function layer = [&](const Tensor& h) { return reader(kit.makers.at(maker)(h)); };
      EXPECT_TRUE(skips_only_when_aimed(kit, {layer}, 63, [&](const auto& work) { return as_step(work); }))
          << maker << ", then " << name;
    }
  }
}

TEST_P(Seen, OneOverflowAnywhereInARandomNetwork) {
  const Kit kit(device);
  std::mt19937 random(GetParam().size());
  const auto pick = [&](const auto& all) -> const auto& {
    return *std::next(all.begin(), static_cast<int64_t>(random() % all.size()));
  };
  for (int trial = 0; trial < 150; ++trial) {
    const ExecutionScope execution({.deterministic = true,
                                    .fuse = random() % 4 > 0,
                                    .conv_kernels = random() % 2 > 0 ? ConvKernels::kMezzo : ConvKernels::kCudnn,
                                    .recompute_above = 0,
                                    .recompute_from = 0});
    const size_t depth = 1 + random() % 4;
    const size_t place = random() % depth;
    const bool in_backward = trial % 3 == 0;
    std::vector<Kit::Function> layers;
    std::string description;
    while (layers.size() < depth) {
      const auto& [name, reader] = pick(kit.readers);
      const auto& [way, maker] = pick(kit.makers);
      if (layers.size() != place) {
        layers.push_back(reader);
      } else if (in_backward) {
        layers.emplace_back([&](const Tensor& h) {
          const Tensor y = reader(h);
          return kit.spoil_gradient(requires_grad(y) ? y : h);
        });
      } else {
        layers.emplace_back([&](const Tensor& h) { return reader(maker(h)); });
      }
      if (layers.size() == place + 1) description += in_backward ? "the gradient of " : way + " into ";
      description += name + "; ";
    }
    EXPECT_TRUE(skips_only_when_aimed(kit, layers, in_backward ? 0 : random() % 64, [&](const auto& work) {
      return as_step(work);
    })) << description;
  }
}

TEST_P(Seen, AnOpOfOnesOwnTakesOneCall) {
  const Kit kit(device);
  const Kit::Function layer = [&](const Tensor& h) {
    Tensor y;
    {
      const OverflowScope unwatched(device);  // as a kernel of one's own is
      y = (kit.spiked(h.detach()) * 2).clone();
    }
    return watch_overflow(record("own", y, {h}, [](Gradients& gradients) { gradients.set(0, gradients.of_output()); }));
  };
  EXPECT_TRUE(skips_only_when_aimed(kit, {layer}, 5, [&](const auto& work) { return as_step(work); }));
}

TEST_P(Seen, AMaskIsNoOverflow) {
  const Kit kit(device);
  Linear model(8, 8);
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions::fixed(1)});
  const Tensor half_mask = kit.mask.to(DType::kFloat16);
  const Tensor keeps = Tensor::from_values({1, 1, 0, 0, 1, 0, 0, 0}, {8}, DType::kFloat32, device);
  const Tensor labels = Tensor::zeros({8}, DType::kInt32, device);
  const Tensor of_keys = Tensor::from_values({0, -kInf}, {2}, DType::kFloat32, device);
  const auto step = as_step([&] {
    const Tensor y = model(kit.tame);
    Tensor loss = cross_entropy(Kit::rows(y + half_mask), labels) + mean(attention(y, y, y, {.mask = of_keys}));
    for (const Tensor& masked : {y + kit.mask, (y + half_mask) * 0.5F, cast(y + kit.mask, DType::kFloat16),
                                 where(keeps, y, -kInf), y + cast((keeps - 1) * 1e9F, DType::kFloat16)})
      loss = loss + mean(softmax(masked) * y) + mean(max_along(masked, -1)) + mean(exp(masked));
    sgd.backward(loss + mean(masked_softmax(y, kit.mask)));
    sgd.step();
  });
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(skips_step(sgd, step));
}

TEST_P(Seen, AnInjectionAtEveryLayerWithEachValue) {
  const ExecutionScope execution({.deterministic = true});
  ResNet model("resnet8", {.classes = 4});
  model.to(device);
  std::vector<Fault> faults;
  model.visit([&](Module& layer) {
    for (const float value : {kInf, -kInf, kNan}) {
      for (const Pass pass : {Pass::kForward, Pass::kBackward}) {
        if (!layer.path().empty()) faults.push_back({layer.path(), value, std::ssize(faults) + 3, 0, pass, 7});
      }
    }
  });
  FaultInjector injector(model, faults);
  Sgd sgd(model, {.lr = 0.01F, .loss_scale = LossScaleOptions{.initial = 1, .dynamic = false, .patience = 1000}});
  const Tensor images = random_normal({2, 4, 4, 3}).to(device);
  const Tensor labels = Tensor::from_labels({0, 1}, device);
  const auto step = as_step([&] {
    sgd.backward(cross_entropy(model(images), labels));
    sgd.step();
  });
  for (int i = 0; i < 2; ++i) EXPECT_FALSE(skips_step(sgd, step));
  for (const Fault& fault : faults) {
    injector.set_step(fault.first_step);
    EXPECT_TRUE(skips_step(sgd, step)) << fault.value << " in " << fault.layer << ", " << name_of(fault.pass);
  }
}

TEST_P(Seen, AnOverflowInEvaluationIsNoneOfTheNextSteps) {
  Sequential model(Linear(1, 1), Lambda(sigmoid));
  model.to(device);
  Sgd sgd(model, {.loss_scale = LossScaleOptions::fixed(1)});
  const Tensor x = filled({1}, 1);
  const auto step = as_step([&] {
    sgd.backward(sum(model(x)));
    sgd.step();
  });
  for (int i = 0; i < 4; ++i) {
    EXPECT_FALSE(skips_step(sgd, step));
    const NoGrad no_grad;
    model(filled({1}, 1e6)).values();
  }
}

// Only a large product has kernels that watch for themselves.
TEST_P(Seen, AnOverflowInALargeProduct) {
  const ExecutionScope execution({.deterministic = true});
  const std::map<std::string, Kit::Function> readers = {{"relu", relu},
                                                        {"slice", [](const Tensor& h) { return slice(h, 0, 0, 1); }}};
  for (const auto& [name, reader] : readers) {
    Sequential model(Linear(8, 8), Lambda(reader));
    model.to(device);
    model.parameters()[0].tensor.fill(1);
    Sgd sgd(model, {.lr = 0, .loss_scale = LossScaleOptions::fixed(1)});
    const Tensor x = filled({130, 8}, 1).to(DType::kFloat16);
    const auto step = as_step([&] {
      sgd.backward(mean(model(x)));
      sgd.step();
    });
    for (const float last_row : {1.0F, 1.0F, -10'000.0F, 1.0F}) {
      x.view({8}, 129L * 8).fill(last_row);
      EXPECT_EQ(static_cast<bool>(skips_step(sgd, step)), last_row < 0) << name;
    }
  }
}

// A later part of an epilogue would bring the value back into range.
TEST_P(Seen, AnOverflowWithinAnEpilogue) {
  const auto overflows =
      [&](const std::function<Tensor(const Tensor& product, const std::function<Tensor(float)>& vector)>& work) {
        const OverflowScope scope(device);
        const auto vector = [&](float value) {
          return require_grad(Tensor::full({8}, value, DType::kFloat16, device));
        };
        const Tensor weight = require_grad(Tensor::full({8, 8}, 5000, DType::kFloat16, device));
        work(linear(Tensor::full({2, 8}, 1, DType::kFloat16, device), weight), vector).values();
        return scope.reader()();
      };
  const Tensor low = require_grad(Tensor::full({2, 8}, -60'000, DType::kFloat16, device));
  EXPECT_TRUE(overflows([](const Tensor& y, const auto& vector) { return (y + vector(40'000)) * vector(0.25F); }));
  EXPECT_TRUE(overflows([&](const Tensor& y, const auto& vector) { return y * vector(2) + low; }));
  EXPECT_FALSE(overflows([&](const Tensor& y, const auto& vector) { return y * vector(1.5F) + low; }));
  const Tensor masked = require_grad(Tensor::full({2, 8}, -kInf, DType::kFloat16, device));
  EXPECT_FALSE(overflows([&](const Tensor& y, const auto&) { return y + masked; }));
}

TEST_P(Seen, AroundABatchNormAndItsPool) {
  const Tensor ones = filled({8}, 1);
  const Tensor zeros = filled({8}, 0);
  const auto overflows = [&](float last, float gain, const Kit::Function& then) {
    const OverflowScope scope(device);
    std::vector<float> values(4L * 8);
    values.back() = last;
    const Tensor x = Tensor::from_values(values, {1, 2, 2, 8}, DType::kFloat16, device);
    then(batch_norm(x, ones * gain, zeros, {false, zeros, ones})).values();
    return scope.reader()();
  };
  for (const float last : {40'000.0F, -40'000.0F}) {
    for (const float gain : {2.0F, -2.0F, 1.0F})
      EXPECT_EQ(overflows(last, gain, [](const Tensor& y) { return max_pool2d(y); }), gain != 1) << last << " " << gain;
  }
  const Tensor filter = Tensor::zeros({8, 3, 3, 1}, DType::kFloat16, device);
  for (const float gain : {2.0F, 1.0F}) {
    EXPECT_EQ(
        overflows(40'000, gain, [&](const Tensor& y) { return conv2d(relu6(y), filter, {.padding = 1, .groups = 8}); }),
        gain != 1);
    EXPECT_EQ(overflows(40'000, gain, relu6), gain != 1);
    EXPECT_EQ(overflows(40'000, gain, [](const Tensor& y) { return global_avg_pool(relu6(y)); }), gain != 1);
    const Tensor of_samples = Tensor::full({1, 1, 1, 8}, 1, DType::kFloat16, device);
    EXPECT_EQ(overflows(-40'000, gain, [&](const Tensor& y) { return relu(y) * of_samples; }), gain != 1);
  }
  const Tensor mask = Tensor::full({1, 2, 2, 8}, -kInf, DType::kFloat16, device);
  EXPECT_FALSE(overflows(40'000, 1, [&](const Tensor& y) { return y + mask; }));
  EXPECT_TRUE(overflows(-40'000, 2, [&](const Tensor& y) { return y + mask; }));
}

TEST_P(Seen, EveryWayToOverflowBeforeATanh) {
  const ExecutionScope execution({.deterministic = true});
  const Kit kit(device);
  for (const auto& [name, maker] : kit.makers) {
    const Kit::Function layer = [&](const Tensor& h) { return tanh(maker(h)); };
    EXPECT_TRUE(skips_only_when_aimed(kit, {layer}, 9, [&](const auto& work) { return as_step(work); })) << name;
  }
}

TEST_P(Seen, AGradientThatAnOpOfOnesOwnWouldLose) {
  const Kit kit(device);
  const Kit::Function layer = [&](const Tensor& h) {
    return kit.spoil_gradient(
        watch_overflow(record("own", h.clone(), {h}, [&](Gradients& all) { all.set(0, kit.tame); })));
  };
  EXPECT_TRUE(skips_only_when_aimed(kit, {layer}, 0, [&](const auto& work) { return as_step(work); }));
}

}  // namespace
}  // namespace mezzo
