#pragma once

#include <memory>

#include "mezzo/framework/runtime/allocation.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

class Deferred;
struct Node;

// Holds either memory, or the recipe for it.
struct Storage final : PendingWork {
  void finish() override;

  Device device;
  std::shared_ptr<Allocation> allocation;
  std::shared_ptr<const Deferred> deferred;
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  int64_t byte_offset = 0;
  Shape shape;
  int64_t numel = 0;
  DType dtype = DType::kFloat32;
  std::shared_ptr<Node> node;  // where its gradient goes; null if it needs none
  // Follows every change made in place: a parameter's low-precision copy, or a running statistic's staged value.
  Tensor mirror;
};

// A tensor that has neither memory nor a recipe yet.
Tensor make_unfilled(Shape shape, DType dtype, Device device);

}  // namespace mezzo
