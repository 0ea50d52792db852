#pragma once

#include "mezzo/framework/tensor/deferred.h"

namespace mezzo {

struct Storage;

// Saves the memory of an op's result, where that op's backward pass reads all that it takes to write it again. The next
// op keeps a deferred stand-in, and its weight's gradient waits until that pass has filled it.
class StandIn {
 public:
  // It does nothing for a small result, or while there is memory to spare.
  void offer(const Tensor& result, std::shared_ptr<const Deferred> recipe);
  // What the next op keeps, if it does and that is still pending.
  Tensor pending() const;
  // Memory that the caller must fill with the result; undefined if nothing waits for it.
  Tensor claim() const;

 private:
  std::weak_ptr<Storage> storage_;
  Shape shape_;
  DType dtype_ = DType::kFloat32;
};

// What an op should keep of x for its backward pass: the same elements, perhaps in another shape.
Tensor stand_in_for(const Tensor& x);

}  // namespace mezzo
