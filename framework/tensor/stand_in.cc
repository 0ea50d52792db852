#include "mezzo/framework/tensor/stand_in.h"

#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

void StandIn::offer(const Tensor& result, std::shared_ptr<const Deferred> recipe) {
  const int64_t to_come = any_recipe_of(result) ? 2 * result.bytes() : 0;  // it and its input
  // One more write costs a fraction of a pass of its own, so it pays for smaller tensors.
  if (!execution().fuse || result.numel() < execution().recompute_from / 4 ||
      memory_use(result.device()).current + to_come < execution().recompute_above)
    return;
  shape_ = result.shape();
  dtype_ = result.dtype();
  // It is no pending work: what it reads must stay as it is until backward anyway.
  const Tensor stand_in = result.impl().storage->stand_in = make_unfilled(shape_, dtype_, result.device());
  stand_in.impl().storage->deferred = std::move(recipe);
  storage_ = stand_in.impl().storage;
}

Tensor StandIn::pending() const {
  std::shared_ptr<Storage> storage = storage_.lock();
  if (!storage || !storage->deferred) return {};
  return Tensor(std::make_shared<TensorImpl>(TensorImpl{std::move(storage), 0, shape_, numel_of(shape_), dtype_}));
}

Tensor StandIn::claim() const {
  Tensor stand_in = pending();
  if (stand_in.defined()) fulfil(stand_in, empty_like(stand_in));
  return stand_in;
}

Tensor stand_in_for(const Tensor& x) {
  const Tensor& stand_in = x.impl().storage->stand_in;
  return stand_in.defined() && stand_in.numel() == x.numel() && !is_shared(x) ? stand_in : x;
}

}  // namespace mezzo
