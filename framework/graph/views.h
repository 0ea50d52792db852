// Slices, permutations and broadcasts, which copy nothing until a tuned kernel needs them contiguous.

#pragma once

#include "mezzo/framework/graph/light_ops.h"

namespace mezzo {

struct View {
  bool is_contiguous() const;

  Tensor base;
  Shape shape;
  Layout layout;
  // As in Strided.
  bool is_private = false;
  bool rest_is_zero = false;
};

// Where x's elements lie, without computing it. Unless strides can say so, the base is x itself.
View view_of(const Tensor& x);
// Pending, unless it is of integers.
Tensor tensor_of(const View& view);

// x, seen in the shape `own`, repeated along the axes where that has a size of 1.
Tensor broadcast(const Tensor& x, const Shape& own, const Shape& shape);

// The length of the base's rows, if the view is the start of each; else 0.
int64_t pitch_of(const View& view);
// The first `width` elements of each row of a private base.
View start_of_rows(const Tensor& base, const Shape& shape);

// The gradient of a tensor of which slices were taken along one axis: theirs, and zeros between. `earlier` is what the
// tensor has been sent so far; if it can be taken in, the result includes it and the second is true.
std::pair<Tensor, bool> place_slice(const Shape& whole, int axis, int64_t begin, const Tensor& dy,
                                    const Tensor& earlier);

}  // namespace mezzo
