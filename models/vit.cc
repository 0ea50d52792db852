#include "mezzo/models/vit.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/blocks.h"
#include "mezzo/models/initial_values.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

int64_t count_patches(const VitOptions& options) {
  const auto [height, width] = options.image_size;
  require(options.patch_size >= 1 && std::min(height, width) >= options.patch_size,
          "images of {}x{} hold no patch of {} pixels", width, height, options.patch_size);
  return (height / options.patch_size) * (width / options.patch_size);
}

}  // namespace

Vit::Vit(const VitOptions& options)
    : class_token_(add_parameter("cls_token", random_normal({1, 1, options.width}, 1e-6F))),
      positions_(add_parameter("pos_embed", random_normal({1, 1 + count_patches(options), options.width}, 0.02F))),
      patches_(
          add("patch_embed", NamedSequence().then("proj", Conv2d(options.channels, options.width, options.patch_size,
                                                                 {.stride = options.patch_size})))),
      blocks_(add("blocks", Sequential())),
      norm_(add(options.norms_after_pool ? "fc_norm" : "norm", LayerNorm(options.width, options.epsilon))),
      head_(add("head", with_normal_weights(
                            Linear(options.width * (options.pool == VitPool::kBoth ? 2 : 1), options.classes)))),
      pool_(options.pool),
      // The class token alone gives the same either way, for less work.
      norms_first_(!options.norms_after_pool && options.pool != VitPool::kToken) {
  BlockStyle style{{"norm1", "norm2"}, {"qkv", "proj"}, {"fc1", "fc2"}, gelu, options.epsilon};
  style.layer_scale = options.layer_scale;
  for (int64_t i = 0; i < options.depth; ++i) {
    style.drop_path = drop_path_at(i, options.depth, options.drop_path);
    blocks_.append(TransformerBlock(options.width, options.heads, style));
  }
}

// The residual stream has the patches' type.
Tensor Vit::forward(const Tensor& images) {
  const Tensor grid = patches_(images);
  const Shape shape{images.size(0), grid.size(1) * grid.size(2), grid.size(3)};
  require(shape[1] + 1 == positions_.size(1), "this ViT is for images of {} patches, and those of shape {} have {}",
          positions_.size(1) - 1, images.shape(), shape[1]);
  const Tensor first = expand(cast(class_token_, grid.dtype()), {shape[0], 1, shape[2]});
  const Tensor tokens = concatenate({first, reshape(grid, shape)}, 1) + cast(positions_, grid.dtype());
  const Tensor last = blocks_(tokens);
  return head_(norms_first_ ? pooled(norm_(last)) : norm_(pooled(last)));
}

Tensor Vit::pooled(const Tensor& tokens) const {
  if (pool_ == VitPool::kToken) return select(tokens, 1, 0);
  Tensor mean = cast(mean_along(slice(tokens, 1, 1, tokens.size(1)), 1), tokens.dtype());
  return pool_ == VitPool::kMean ? mean : concatenate({select(tokens, 1, 0), mean}, 1);
}

}  // namespace mezzo
