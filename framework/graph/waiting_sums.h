// A sum takes a pass over its tensor, which leaves partial sums, and then a small kernel for their totals. In backward
// both wait: the pass for other work on the same tensors, and the totals for those of other sums.

#pragma once

#include "mezzo/framework/graph/sums.h"

namespace mezzo {

struct Sum {
  int64_t width() const;

  // One of these two, as far as it has come.
  Tensor x;
  PartialSums partial;
  Shape shape;
  int64_t groups;
  float factor;
};

// Its result; in backward, a pending one.
Tensor add_sum(Sum sum);

// Stores x in the pass of the sums that load the same tensors. False, with x as it was, if none waits.
bool store_with_waiting_sums(const Tensor& x);

// The passes alone, since those hold large tensors.
void run_waiting_passes();

}  // namespace mezzo
