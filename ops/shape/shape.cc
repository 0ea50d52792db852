#include "mezzo/ops/shape/shape.h"
#include <algorithm>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {

Tensor reshape(const Tensor& x, Shape shape) {
  int64_t left = x.numel();
  bool fits = std::ranges::count(shape, -1) <= 1;
  for (const int64_t size : shape) {
    if (size == -1) continue;
    fits = fits && size >= 1 && left % size == 0;
    if (fits) left /= size;
  }
  const auto open = std::ranges::find(shape, -1);
  require(fits && (left == 1 || open != shape.end()), "reshape: {} does not fit shape {}", x.shape(), shape);
  if (open != shape.end()) *open = left;
  if (shape == x.shape()) return x;
  return record("reshape", x.view(std::move(shape)), {x}, [original = x.shape()](Gradients& gradients) {
    gradients.set(0, gradients.of_output().view(original));
  });
}

}  // namespace mezzo
