#pragma once

#include <string_view>

#include "mezzo/models/layers.h"

namespace mezzo {

struct ResNetOptions {
  int64_t classes = 1000;
  int64_t in_channels = 3;
  // A 3x3 stem at stride 1 with no max-pool, for images up to about 64 pixels wide. ResNet-8 to 110 always have it.
  bool small_images = false;
  // The probability that the last block drops a sample's branch; see drop_path_at().
  float drop_path = 0;
};

// resnet8, 20, 32, 56 and 110 are He et al.'s CIFAR networks, with projection shortcuts. resnet50d is timm's, and the
// others are torchvision's. All use their parameter names.
class ResNet : public Module {
 public:
  explicit ResNet(std::string_view name, const ResNetOptions& options = {});

  static std::vector<std::string_view> names();
  // The name of the one that has the parameters for which `has` is true; empty if none has. Names do not tell the wide
  // and the grouped ResNet-50 from the plain one.
  static std::string_view recognize(const std::function<bool(const std::string&)>& has);

 private:
  Tensor forward(const Tensor& x) override;

  std::vector<Module*> stem_;
  std::vector<Module*> stages_;
  Module* classifier_;
  bool pools_stem_;
};

}  // namespace mezzo
