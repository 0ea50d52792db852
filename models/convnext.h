#pragma once

#include <array>

#include "mezzo/models/layers.h"

namespace mezzo {

// The defaults are ConvNeXt-T's.
struct ConvNextOptions {
  int64_t classes = 1000;
  int64_t channels = 3;
  int64_t patch_size = 4;
  int64_t width = 96;  // of the first stage; each next one doubles it
  std::array<int64_t, 4> depths = {3, 3, 9, 3};
  float drop_path = 0;  // of the last block
};

// Under timm's names. Images need at least 8 patches each way.
class ConvNext : public Module {
 public:
  explicit ConvNext(const ConvNextOptions& options = {});

 private:
  Tensor forward(const Tensor& images) override { return head_(stages_(stem_(images))); }

  Module& stem_;
  Sequential& stages_;
  Module& head_;
};

}  // namespace mezzo
