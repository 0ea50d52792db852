#include "mezzo/vision/test_views.h"

#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/data/sampling.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/embedding/embedding.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

// Shifted by `shift` pixels down and right, with the edges reflected.
Tensor view_of_images(const Tensor& images, int shift, bool mirrored) {
  if (shift == 0 && !mirrored) return images;
  const OpInterior interior;
  const auto height = static_cast<int>(images.size(1));
  const auto width = static_cast<int>(images.size(2));
  std::vector<int32_t> sources;
  for (int row = 0; row < height; ++row) {
    for (int column = 0; column < width; ++column)
      sources.push_back(reflected(row + shift, height) * width +
                        reflected((mirrored ? width - 1 - column : column) + shift, width));
  }
  const Tensor by_pixel = transpose(reshape(images, {images.size(0), std::ssize(sources), -1}), 0, 1);
  const Tensor moved =
      embedding(Tensor::from_labels(sources, images.device()), reshape(by_pixel, {std::ssize(sources), -1}));
  return reshape(transpose(reshape(moved, by_pixel.shape()), 0, 1), images.shape());
}

Tensor both_ways(Module& model, const Tensor& images, int shift) {
  const auto logits = [&](bool mirrored) {
    return cast(model(view_of_images(images, shift, mirrored)), DType::kFloat32);
  };
  return (logits(false) + logits(true)) * 0.5F;
}

}  // namespace

Answering averaged_over(config::Views::Kind views) {
  if (views == config::Views::single) return {};
  return [views](Module& model, const Tensor& images) {
    Tensor centre = both_ways(model, images, 0);
    if (views == config::Views::mirror) return centre;
    return centre * 0.5F + (both_ways(model, images, -1) + both_ways(model, images, 1)) * 0.25F;
  };
}

}  // namespace mezzo
