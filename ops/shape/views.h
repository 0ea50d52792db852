// Slices and permutations that copy nothing until somebody reads them. An op that takes strides never does.

#pragma once

#include "mezzo/framework/tensor/deferred.h"
#include "mezzo/ops/shape/strided.h"

namespace mezzo {

struct View {
  bool is_contiguous() const;

  Tensor base;
  Shape shape;
  Layout layout;
  // No user has a handle to the base, so a tensor may share its memory.
  bool is_private = false;
  bool rest_is_zero = false;  // of the base
  // Optional, for a gradient: the sums of the base's rows, as FP32 [parts, 1, width].
  Tensor partial_sums;
};

// Where x's elements lie, without computing it if it is a view.
View view_of(const Tensor& x);
// With `later`, the copy waits for a reader.
Tensor tensor_of(const View& view, bool later);
// As Tensor::view(), but a view stays one if strides can give that shape.
Tensor reshaped(const Tensor& x, const Shape& shape);

// The length of the base's rows, if the view is the start of each; else 0.
int64_t pitch_of(const View& view);
// The first `width` elements of each row of a private base.
View start_of_rows(const Tensor& base, const Shape& shape);

// As check_if_unchecked(), but a view stays one.
void check_through_view(const Tensor& x);

// The gradient of a tensor of which slices were taken along one axis: theirs, and zeros between. `earlier` is what the
// tensor has been sent so far; if it can be taken in, the result includes it and the second is true.
std::pair<Tensor, bool> place_slice(const Shape& whole, int axis, int64_t begin, const Tensor& dy,
                                    const Tensor& earlier);

}  // namespace mezzo
