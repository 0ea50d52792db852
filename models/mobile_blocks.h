#pragma once

#include "mezzo/models/entries.h"
#include "mezzo/models/layers.h"

namespace mezzo {

// What EfficientNet and MobileNetV3 are made of, under timm's names.

using Activation = Tensor (*)(const Tensor&);

struct MobileBlock {
  int64_t expanded;  // the depthwise filter's channels; if they are the input's, nothing comes before it
  int64_t out;
  int64_t filter;
  int64_t stride;
  Activation activation;
  int64_t squeezed = 0;  // 0 for no squeeze-and-excite
};

struct Excitation {
  Activation inner;
  Activation gate;
};

// With no bias, and padded to keep the size.
Conv2d make_mobile_conv(int64_t in, int64_t out, int64_t filter = 1, int64_t stride = 1, int64_t groups = 1);

// A Sequential of stages, each a Sequential of blocks.
Sequential make_mobile_stages(int64_t in, const std::vector<std::vector<MobileBlock>>& stages, Excitation excitation,
                              float drop_path);

// `architecture` is timm's name.
ModelEntry mobile_entry(const std::string& name, const std::string& architecture, decltype(ModelEntry::build) build);

}  // namespace mezzo
