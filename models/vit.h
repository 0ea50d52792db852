#pragma once

#include "mezzo/models/layers.h"

namespace mezzo {

// What the head reads: the class token, the mean of the patches, or both side by side, as transformers' DINOv2 does.
enum class VitPool : uint8_t { kToken, kMean, kBoth };

// The defaults are ViT-B/16's.
struct VitOptions {
  int64_t classes = 1000;
  int64_t channels = 3;
  Size2 image_size = 224;
  int64_t patch_size = 16;
  int64_t width = 768;
  int64_t depth = 12;
  int64_t heads = 12;
  float epsilon = 1e-6F;
  bool layer_scale = false;  // as DINOv2 has
  float drop_path = 0;       // of the last block
  VitPool pool = VitPool::kToken;
  bool norms_after_pool = false;  // the last norm is then named fc_norm
};

// A vision transformer, under timm's names. Pixels beyond the last whole patch are left out.
class Vit : public Module {
 public:
  explicit Vit(const VitOptions& options = {});

 private:
  Tensor forward(const Tensor& images) override;
  Tensor pooled(const Tensor& tokens) const;

  Tensor class_token_;
  Tensor positions_;
  Module& patches_;
  Sequential& blocks_;
  Module& norm_;
  Module& head_;
  VitPool pool_;
  bool norms_first_;
};

}  // namespace mezzo
