// Lets a pattern find ops that were written out, and put one op in their place before anything has run. Those ops stay
// on the tape and pending, for whoever else uses their results.

#pragma once

#include <string>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The op that made a pending tensor, and its inputs with their places on the tape.
struct Origin {
  std::string op;
  std::vector<Tensor> inputs;
  Shape shape;  // before any reshape()
};
// Null unless x is still pending, and is the very handle that the op, or a reshape() of it, returned.
std::shared_ptr<const Origin> origin_of(const Tensor& x);

}  // namespace mezzo
