#include "mezzo/models/resnet.h"
#include <algorithm>
#include <array>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/pool/pool.h"

namespace mezzo {
namespace {

struct Architecture {
  std::string_view name;
  int64_t width;  // of the first stage; each later one doubles it
  std::array<int, 4> blocks;
  bool bottleneck = false;

  bool is_for_cifar() const { return blocks.back() == 0; }
};

constexpr Architecture kArchitectures[] = {
    {"resnet8", 16, {1, 1, 1}},     {"resnet20", 16, {3, 3, 3}},          {"resnet32", 16, {5, 5, 5}},
    {"resnet56", 16, {9, 9, 9}},    {"resnet110", 16, {18, 18, 18}},      {"resnet18", 64, {2, 2, 2, 2}},
    {"resnet34", 64, {3, 4, 6, 3}}, {"resnet50", 64, {3, 4, 6, 3}, true}, {"resnet101", 64, {3, 4, 23, 3}, true},
};

struct ConvSpec {
  int64_t channels;
  int64_t filter;
  int64_t stride = 1;
};

Conv2d make_conv(int64_t in_channels, ConvSpec spec, ConvInit init) {
  return {in_channels,
          spec.channels,
          spec.filter,
          {.stride = spec.stride, .padding = spec.filter / 2, .bias = false, .init = init}};
}

class ResidualBlock : public Module {
 public:
  ResidualBlock(int64_t in_channels, const std::vector<ConvSpec>& specs, ConvInit init) {
    ConvSpec whole{in_channels, 1};
    for (const ConvSpec& spec : specs) {
      const std::string number = std::to_string(branch_.size() + 1);
      Conv2d& conv = add("conv" + number, make_conv(whole.channels, spec, init));
      branch_.emplace_back(&conv, &add("bn" + number, BatchNorm(spec.channels)));
      whole.channels = spec.channels;
      whole.stride *= spec.stride;
    }
    if (whole.stride != 1 || whole.channels != in_channels) {
      shortcut_ = &add("downsample", Sequential(make_conv(in_channels, whole, init), BatchNorm(whole.channels)));
    }
  }

 private:
  Tensor forward(const Tensor& x) override {
    Tensor y;
    for (const auto& [conv, norm] : branch_) y = (*norm)((*conv)(y.defined() ? relu(y) : x));
    return relu(y + (shortcut_ != nullptr ? (*shortcut_)(x) : x));
  }

  std::vector<std::pair<Conv2d*, BatchNorm*>> branch_;
  Module* shortcut_ = nullptr;
};

}  // namespace

ResNet::ResNet(std::string_view name, const ResNetOptions& options) {
  const auto* architecture = std::ranges::find(kArchitectures, name, &Architecture::name);
  require(architecture != std::end(kArchitectures), "'{}' is not a model; use {}", name, fmt::join(names(), ", "));
  const ConvInit init = architecture->is_for_cifar() ? ConvInit::kUniform : ConvInit::kHe;
  pools_stem_ = !options.small_images && !architecture->is_for_cifar();

  int64_t channels = architecture->width;
  const ConvSpec stem = pools_stem_ ? ConvSpec{channels, 7, 2} : ConvSpec{channels, 3};
  stem_ = {&add("conv1", make_conv(options.in_channels, stem, init)), &add("bn1", BatchNorm(channels))};
  for (const int blocks : architecture->blocks) {
    if (blocks == 0) break;
    const int64_t width = architecture->width << stages_.size();
    Sequential stage;
    for (int block = 0; block < blocks; ++block) {
      const int64_t stride = block == 0 && !stages_.empty() ? 2 : 1;
      const std::vector<ConvSpec> specs = architecture->bottleneck
                                              ? std::vector<ConvSpec>{{width, 1}, {width, 3, stride}, {4 * width, 1}}
                                              : std::vector<ConvSpec>{{width, 3, stride}, {width, 3}};
      stage.append(ResidualBlock(channels, specs, init));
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
    if (architecture.blocks == blocks && architecture.bottleneck == has("layer1.0.conv3.weight"))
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
