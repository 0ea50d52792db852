#pragma once

#include "mezzo/framework/image/image.h"

namespace mezzo {

// Which part of a picture of that height and width a model is shown.

Box whole_box(int64_t height, int64_t width);

// The height and width that the format's fit is for, of which the model sees the middle.
std::pair<int64_t, int64_t> size_before_crop(const ImageFormat& format);

// What the format's fit leaves of it, on the pixel grid of torchvision's Resize and CenterCrop. Where the picture is
// padded, the box reaches beyond it.
Box centre_box(int64_t height, int64_t width, const ImageFormat& format);

// From `min_area` to all of the picture, as torchvision's RandomResizedCrop draws it. Its width over its height is
// from 3/4 to 4/3 of `aspect`.
Box random_box(int64_t height, int64_t width, double min_area, uint64_t key, double aspect = 1);

// The pixels of a model's image that the picture covers.
struct Inset {
  int64_t top = 0;
  int64_t left = 0;
  int64_t height = 0;
  int64_t width = 0;

  bool fills(const ImageFormat& format) const { return height == format.height && width == format.width; }
};

// Cuts the box down to the picture, and returns where the rest of it goes.
Inset clip(Box& box, int64_t height, int64_t width, const ImageFormat& format);
// An image of the inset's size, on the format's fill.
Image padded(Image image, const Inset& inset, const ImageFormat& format);

// As centre_box() frames it.
Image fitted(Image image, const ImageFormat& format);

}  // namespace mezzo
