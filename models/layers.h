#pragma once

#include <functional>

#include "mezzo/framework/module/module.h"
#include "mezzo/models/lora/adaptable_layer.h"
#include "mezzo/ops/conv/conv.h"

namespace mezzo {

enum class ConvInit : uint8_t {
  kUniform,  // within 1 / sqrt(fan-in), as PyTorch's layers start
  kHe,       // normal with variance 2 / fan-out, as torchvision's ResNets start
};

struct Conv2dLayerOptions {
  Size2 stride = 1;
  Size2 padding = 0;
  Size2 dilation = 1;
  int64_t groups = 1;
  bool bias = true;
  ConvInit init = ConvInit::kUniform;
};

class Conv2d : public Module {
 public:
  Conv2d(int64_t in_channels, int64_t out_channels, Size2 filter, const Conv2dLayerOptions& options = {});
  const Conv2dLayerOptions& options() const { return options_; }

  Tensor weight;
  Tensor bias;

 private:
  Tensor forward(const Tensor& x) override;

  Conv2dLayerOptions options_;
};

struct BatchNormLayerOptions {
  float momentum = 0.1F;
  float epsilon = 1e-5F;
  // Otherwise `weight` is a buffer of ones.
  bool learns_gain = true;
};

class BatchNorm : public Module {
 public:
  explicit BatchNorm(int64_t channels, const BatchNormLayerOptions& options = {});
  const BatchNormLayerOptions& options() const { return options_; }

  Tensor weight;
  Tensor bias;
  Tensor running_mean;
  Tensor running_variance;

 private:
  Tensor forward(const Tensor& x) override;

  BatchNormLayerOptions options_;
};

struct LinearLayerOptions {
  bool bias = true;
};

class Linear : public AdaptableLayer {
 public:
  Linear(int64_t in_features, int64_t out_features, const LinearLayerOptions& options = {});
  // With no bias, on these values [out, in]. They are tied if they are another layer's parameter.
  explicit Linear(const Tensor& initial);

  Tensor weight;
  Tensor bias;

 private:
  Tensor forward(const Tensor& x) override;
};

class LayerNorm : public Module {
 public:
  explicit LayerNorm(int64_t width, float epsilon = 1e-5F);

  Tensor weight;
  Tensor bias;

 private:
  Tensor forward(const Tensor& x) override;

  float epsilon_;
};

class RmsNorm : public Module {
 public:
  explicit RmsNorm(int64_t width, float epsilon = 1e-6F);

  Tensor weight;

 private:
  Tensor forward(const Tensor& x) override;

  float epsilon_;
};

class GroupNorm : public Module {
 public:
  GroupNorm(int64_t groups, int64_t channels, float epsilon = 1e-5F);

  Tensor weight;
  Tensor bias;

 private:
  Tensor forward(const Tensor& x) override;

  int64_t groups_;
  float epsilon_;
};

// Drops whole samples of a residual branch. In evaluation it returns its input.
class DropPath : public Module {
 public:
  explicit DropPath(float probability);

 private:
  Tensor forward(const Tensor& x) override;

  float probability_;
};

// The probability for one of a network's blocks: it rises in a line from 0 for the first to `last`.
inline float drop_path_at(int64_t block, int64_t blocks, float last) {
  return blocks > 1 ? last * static_cast<float>(block) / static_cast<float>(blocks - 1) : last;
}

// In evaluation it returns its input.
class Dropout : public Module {
 public:
  explicit Dropout(float probability = 0.5F);

 private:
  Tensor forward(const Tensor& x) override;

  float probability_;
};

// A function with no parameters as a layer: Lambda(relu).
class Lambda : public Module {
 public:
  explicit Lambda(std::function<Tensor(const Tensor&)> function) : function_(std::move(function)) {}

 private:
  Tensor forward(const Tensor& x) override { return function_(x); }

  std::function<Tensor(const Tensor&)> function_;
};

// Layers in a row, named "0", "1" and so on. With none, it returns its input.
class Sequential : public Module {
 public:
  Sequential() = default;
  template <std::derived_from<Module>... Layers>
  explicit Sequential(Layers... layers) {
    (append(std::move(layers)), ...);
  }

  template <std::derived_from<Module> Layer>
  Layer& append(Layer layer) {
    Layer& added = add(std::to_string(layers_.size()), std::move(layer));
    layers_.push_back(&added);
    return added;
  }
  const std::vector<Module*>& layers() const { return layers_; }

 private:
  Tensor forward(const Tensor& x) override;

  std::vector<Module*> layers_;
};

// Calls recompute() on each block of a model: each innermost layer of a Sequential that has layers of its own. Returns
// how many there are.
int64_t recompute_blocks(Module& model);

}  // namespace mezzo
