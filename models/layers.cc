#include "mezzo/models/layers.h"
#include <algorithm>
#include <cmath>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/batch_norm/batch_norm.h"
#include "mezzo/ops/dropout/dropout.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/row_norm/row_norm.h"

namespace mezzo {

Conv2d::Conv2d(int64_t in_channels, int64_t out_channels, Size2 filter, const Conv2dLayerOptions& options)
    : options_(options) {
  require(options.groups >= 1 && in_channels % options.groups == 0 && out_channels % options.groups == 0,
          "Conv2d: {} groups do not divide {} input and {} output channels", options.groups, in_channels, out_channels);
  const Shape shape{out_channels, filter.height, filter.width, in_channels / options.groups};
  const int64_t taps = filter.height * filter.width;
  weight = add_filter("weight", options.init == ConvInit::kHe
                                    ? random_normal(shape, std::sqrt(2 / static_cast<float>(out_channels * taps)))
                                    : uniform_for(shape, shape[3] * taps));
  if (options.bias) bias = add_parameter("bias", uniform_for({out_channels}, shape[3] * taps));
}

Tensor Conv2d::forward(const Tensor& x) {
  return conv2d(x, weight, {options_.stride, options_.padding, options_.dilation, options_.groups, bias});
}

BatchNorm::BatchNorm(int64_t channels, const BatchNormLayerOptions& options)
    : weight(options.learns_gain ? add_parameter("weight", Tensor::full({channels}, 1))
                                 : add_buffer("weight", Tensor::full({channels}, 1))),
      bias(add_parameter("bias", Tensor::zeros({channels}))),
      running_mean(add_buffer("running_mean", Tensor::zeros({channels}))),
      running_variance(add_buffer("running_var", Tensor::full({channels}, 1))),
      options_(options) {}

Tensor BatchNorm::forward(const Tensor& x) {
  return batch_norm(
      x, weight, bias,
      {is_training() && !is_frozen(), running_mean, running_variance, options_.momentum, options_.epsilon});
}

Linear::Linear(const Tensor& initial) : weight(add_parameter("weight", initial)) {
  require(initial.rank() == 2, "Linear: the weight must be [out, in], not {}", initial.shape());
  set_matrix(weight, false);
}

Linear::Linear(int64_t in_features, int64_t out_features, const LinearLayerOptions& options)
    : Linear(uniform_for({out_features, in_features}, in_features)) {
  if (options.bias) bias = add_parameter("bias", uniform_for({out_features}, in_features));
}

Tensor Linear::forward(const Tensor& x) { return adapted(x, linear(x, weight, bias)); }

LayerNorm::LayerNorm(int64_t width, float epsilon)
    : weight(add_parameter("weight", Tensor::full({width}, 1))),
      bias(add_parameter("bias", Tensor::zeros({width}))),
      epsilon_(epsilon) {}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, weight, bias, epsilon_); }

RmsNorm::RmsNorm(int64_t width, float epsilon)
    : weight(add_parameter("weight", Tensor::full({width}, 1))), epsilon_(epsilon) {}

Tensor RmsNorm::forward(const Tensor& x) { return rms_norm(x, weight, epsilon_); }

GroupNorm::GroupNorm(int64_t groups, int64_t channels, float epsilon)
    : weight(add_parameter("weight", Tensor::full({channels}, 1))),
      bias(add_parameter("bias", Tensor::zeros({channels}))),
      groups_(groups),
      epsilon_(epsilon) {
  require(groups >= 1 && channels % groups == 0, "GroupNorm: {} groups do not divide {} channels", groups, channels);
}

Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, groups_, weight, bias, epsilon_); }

DropPath::DropPath(float probability) : probability_(probability) {
  require(probability >= 0 && probability <= 1, "DropPath: the probability must be from 0 to 1, not {}", probability);
}

Tensor DropPath::forward(const Tensor& x) { return is_training() ? drop_path(x, probability_) : x; }

Dropout::Dropout(float probability) : probability_(probability) {
  require(probability >= 0 && probability <= 1, "Dropout: the probability must be from 0 to 1, not {}", probability);
}

Tensor Dropout::forward(const Tensor& x) { return is_training() ? dropout(x, probability_) : x; }

Tensor Sequential::forward(const Tensor& x) {
  Tensor y = x;
  for (Module* layer : layers_) y = (*layer)(y);
  return y;
}

int64_t recompute_blocks(Module& model) {
  std::vector<Module*> all;
  model.visit([&](Module& layer) { all.push_back(&layer); });
  const auto holds = [](const Module* outer, const Module* inner) {
    return inner->path().starts_with(outer->path() + ".");
  };
  const auto is_composite = [&](const Module* layer) {
    return std::ranges::any_of(all, [&](const Module* other) { return holds(layer, other); });
  };
  std::vector<Module*> blocks;
  for (const Module* layer : all) {
    const auto* row = dynamic_cast<const Sequential*>(layer);
    if (row != nullptr) std::ranges::copy_if(row->layers(), std::back_inserter(blocks), is_composite);
  }
  int64_t count = 0;
  for (Module* block : blocks) {
    if (std::ranges::any_of(blocks, [&](const Module* other) { return holds(block, other); })) continue;
    block->recompute();
    ++count;
  }
  return count;
}

}  // namespace mezzo
