#pragma once

#include "mezzo/framework/image/image.h"

namespace mezzo {

// Which part of a picture of that height and width a model is shown.

Box whole_box(int64_t height, int64_t width);

// The largest part about the centre that has the format's shape. A photograph gets its share of that, on the pixel grid
// of torchvision's Resize(256) and CenterCrop(224).
Box centre_box(int64_t height, int64_t width, const ImageFormat& format);

// From `min_area` to all of the picture, with sides between 3:4 and 4:3, as torchvision's RandomResizedCrop draws it.
Box random_box(int64_t height, int64_t width, double min_area, uint64_t key);

}  // namespace mezzo
