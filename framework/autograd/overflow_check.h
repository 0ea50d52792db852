#pragma once

#include "mezzo/framework/autograd/autograd.h"

namespace mezzo {

// What an op's forward kernels do about a value that is not finite. Backward kernels all pass such a value on, so it
// reaches a parameter's gradient.
enum class OverflowCheck : uint8_t {
  kBlind,    // they may lose one and make none, so an unchecked input takes a pass of its own
  kWatches,  // they raise the overflow flag for an unchecked input's, and for one of their own
  kCarries,  // they keep every one and make none
  kSpreads,  // they keep every one and may make more, so the output's first reader must look
  kMakes,    // they may lose one and may make more
};

// As the public record(), which is blind.
Tensor record(std::string_view op, OverflowCheck check_kind, Tensor output, const std::vector<Tensor>& inputs,
              std::function<void(Gradients&)> backward);

// The result of an op that has an input with no elements: every element is `value`, and every gradient 0.
Tensor record_constant(std::string_view op, const Shape& shape, DType dtype, const std::vector<Tensor>& inputs,
                       float value = 0);

// For patterns: computes x, and raises the overflow flag if it holds inf or NaN.
struct OverflowCheckCall {
  using Result = bool;
  Tensor x;
};

bool is_unchecked(const Tensor& tensor);
bool is_learned(const Tensor& tensor);
// Raises the overflow flag if the tensor is unchecked and holds inf or NaN.
void check_if_unchecked(const Tensor& tensor);

// The same, but a view stays one.
void check_through_view(const Tensor& x);

// For patterns: a pending x in that type, watched for overflow and not on the tape.
struct CastCall {
  using Result = Tensor;
  Tensor x;
  DType dtype;
};

// A change of type that raises the flag where a value does not fit. It is not on the tape.
Tensor converted_watching(const Tensor& x, DType dtype);
// The same on the tape, unless the caller has the result already.
Tensor recorded_cast(const Tensor& x, DType dtype, const Tensor& result = {});

}  // namespace mezzo
