#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// These take tensors of any type.

Tensor unsqueeze(const Tensor& x, int axis);
// An axis that is longer than 1 stays.
Tensor squeeze(const Tensor& x, int axis);
Tensor stack(const std::vector<Tensor>& parts, int axis = 0);
// Into parts of those lengths, or of that one but for the last.
std::vector<Tensor> split(const Tensor& x, const Shape& lengths, int axis = 0);
std::vector<Tensor> split(const Tensor& x, int64_t length, int axis = 0);
// Every step-th position from `begin` up to `end`. It is a copy.
Tensor slice(const Tensor& x, int axis, int64_t begin, int64_t end, int64_t step);
Tensor flip(const Tensor& x, const std::vector<int>& axes);
Tensor roll(const Tensor& x, int64_t shift, int axis);

enum class PadMode : uint8_t { kConstant, kReflect, kReplicate, kCircular };

// As in PyTorch, `widths` has two for each axis, from the last: an image's channels come first. A negative one crops.
Tensor pad(const Tensor& x, const Shape& widths, PadMode mode = PadMode::kConstant, float value = 0);

}  // namespace mezzo
