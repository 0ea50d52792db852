#include "mezzo/models/resnet.h"
#include <algorithm>
#include <array>

#include <numeric>
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

struct Architecture {
  std::string_view name;
  int64_t width;  // of the first stage; each later one doubles it
  std::array<int, 4> blocks;
  bool bottleneck = false;
  // Of a bottleneck's 3x3 filter.
  int64_t widening = 1;
  int64_t groups = 1;
  // Three 3x3 filters as the stem, and an average before each projection that strides.
  bool is_type_d = false;

  bool is_for_cifar() const { return blocks.back() == 0; }
};

constexpr Architecture kArchitectures[] = {
    {"resnet8", 16, {1, 1, 1}},
    {"resnet20", 16, {3, 3, 3}},
    {"resnet32", 16, {5, 5, 5}},
    {"resnet56", 16, {9, 9, 9}},
    {"resnet110", 16, {18, 18, 18}},
    {"resnet18", 64, {2, 2, 2, 2}},
    {"resnet34", 64, {3, 4, 6, 3}},
    {"resnet50", 64, {3, 4, 6, 3}, true},
    {"resnet101", 64, {3, 4, 23, 3}, true},
    {"resnet152", 64, {3, 8, 36, 3}, true},
    {"resnet50d", 64, {3, 4, 6, 3}, true, 1, 1, true},
    {"resnext50_32x4d", 64, {3, 4, 6, 3}, true, 2, 32},
    {"wide_resnet50_2", 64, {3, 4, 6, 3}, true, 2},
};

struct ConvSpec {
  int64_t channels;
  int64_t filter;
  int64_t stride = 1;
  int64_t groups = 1;
};

Conv2d make_conv(int64_t in_channels, ConvSpec spec, ConvInit init) {
  return {in_channels,
          spec.channels,
          spec.filter,
          {.stride = spec.stride, .padding = spec.filter / 2, .groups = spec.groups, .bias = false, .init = init}};
}

// An odd last row or column is averaged alone.
Tensor halved(const Tensor& input) {
  Tensor x = input;
  for (const int axis : {1, 2}) {
    if (x.size(axis) % 2 == 1) x = concatenate({x, slice(x, axis, -1, x.size(axis))}, axis);
  }
  return avg_pool2d(x);
}

Sequential make_projection(int64_t in_channels, ConvSpec spec, ConvInit init, bool averages) {
  Sequential layers;
  if (averages) layers.append(std::exchange(spec.stride, 1) > 1 ? Lambda(halved) : Lambda(std::identity()));
  layers.append(make_conv(in_channels, spec, init));
  layers.append(BatchNorm(spec.channels));
  return layers;
}

Sequential make_deep_stem(int64_t in_channels, int64_t width, int64_t stride) {
  const auto conv = [](int64_t in, int64_t out, int64_t step) { return make_conv(in, {out, 3, step}, ConvInit::kHe); };
  Sequential layers;
  for (int i = 0; i < 2; ++i) {
    layers.append(i == 0 ? conv(in_channels, width / 2, stride) : conv(width / 2, width / 2, 1));
    layers.append(BatchNorm(width / 2));
    layers.append(Lambda(relu));
  }
  layers.append(conv(width / 2, width, 1));
  return layers;
}

class ResidualBlock : public Module {
 public:
  ResidualBlock(int64_t in_channels, const std::vector<ConvSpec>& specs, ConvInit init, bool averages,
                float drop_path) {
    ConvSpec whole{in_channels, 1};
    for (const ConvSpec& spec : specs) {
      const std::string number = std::to_string(branch_.size() + 1);
      Conv2d& conv = add("conv" + number, make_conv(whole.channels, spec, init));
      branch_.emplace_back(&conv, &add("bn" + number, BatchNorm(spec.channels)));
      whole.channels = spec.channels;
      whole.stride *= spec.stride;
    }
    if (whole.stride != 1 || whole.channels != in_channels) {
      shortcut_ = &add("downsample", make_projection(in_channels, whole, init, averages));
    }
    if (drop_path > 0) drop_ = &add("drop_path", DropPath(drop_path));
  }

 private:
  Tensor forward(const Tensor& x) override {
    Tensor y;
    for (const auto& [conv, norm] : branch_) y = (*norm)((*conv)(y.defined() ? relu(y) : x));
    if (drop_ != nullptr) y = (*drop_)(y);
    return relu(y + (shortcut_ != nullptr ? (*shortcut_)(x) : x));
  }

  std::vector<std::pair<Conv2d*, BatchNorm*>> branch_;
  Module* shortcut_ = nullptr;
  Module* drop_ = nullptr;
};

}  // namespace

ResNet::ResNet(std::string_view name, const ResNetOptions& options) {
  const auto* architecture = std::ranges::find(kArchitectures, name, &Architecture::name);
  require(architecture != std::end(kArchitectures), "'{}' is not a model; use {}", name, fmt::join(names(), ", "));
  const ConvInit init = architecture->is_for_cifar() ? ConvInit::kUniform : ConvInit::kHe;
  pools_stem_ = !options.small_images && !architecture->is_for_cifar();

  int64_t channels = architecture->width;
  const ConvSpec stem = pools_stem_ ? ConvSpec{channels, 7, 2} : ConvSpec{channels, 3};
  if (architecture->is_type_d) {
    stem_ = {&add("conv1", make_deep_stem(options.in_channels, channels, stem.stride))};
  } else {
    stem_ = {&add("conv1", make_conv(options.in_channels, stem, init))};
  }
  stem_.push_back(&add("bn1", BatchNorm(channels)));
  const int all_blocks = std::accumulate(architecture->blocks.begin(), architecture->blocks.end(), 0);
  int number = 0;
  for (const int blocks : architecture->blocks) {
    if (blocks == 0) break;
    const int64_t width = architecture->width << stages_.size();
    Sequential stage;
    for (int block = 0; block < blocks; ++block) {
      const int64_t stride = block == 0 && !stages_.empty() ? 2 : 1;
      const int64_t inner = width * architecture->widening;
      const std::vector<ConvSpec> specs =
          architecture->bottleneck
              ? std::vector<ConvSpec>{{inner, 1}, {inner, 3, stride, architecture->groups}, {4 * width, 1}}
              : std::vector<ConvSpec>{{width, 3, stride}, {width, 3}};
      stage.append(ResidualBlock(channels, specs, init, architecture->is_type_d,
                                 drop_path_at(number++, all_blocks, options.drop_path)));
      channels = specs.back().channels;
    }
    stages_.push_back(&add(fmt::format("layer{}", stages_.size() + 1), std::move(stage)));
  }
  classifier_ = &add("fc", Linear(channels, options.classes));
}

std::vector<std::string_view> ResNet::names() {
  std::vector<std::string_view> names;
  for (const Architecture& architecture : kArchitectures) names.push_back(architecture.name);
  return names;
}

std::string_view ResNet::recognize(const std::function<bool(const std::string&)>& has) {
  std::array<int, 4> blocks{};
  for (size_t stage = 0; stage < blocks.size(); ++stage) {
    while (has(fmt::format("layer{}.{}.conv1.weight", stage + 1, blocks[stage]))) ++blocks[stage];
  }
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.blocks == blocks && architecture.bottleneck == has("layer1.0.conv3.weight") &&
        architecture.is_type_d == has("conv1.0.weight"))
      return architecture.name;
  }
  return {};
}

Tensor ResNet::forward(const Tensor& x) {
  Tensor y = x;
  for (Module* layer : stem_) y = (*layer)(y);
  y = relu(y);
  if (pools_stem_) y = max_pool2d(y, {.size = 3, .stride = 2, .padding = 1});
  for (Module* stage : stages_) y = (*stage)(y);
  return (*classifier_)(global_avg_pool(y));
}

}  // namespace mezzo
