#include "mezzo/framework/tensor/deferred.h"

#include <utility>

#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

void adopt(Storage& storage, const Tensor& result) {
  materialize(result);
  storage.allocation = result.impl().storage->allocation;
  storage.deferred = nullptr;
  storage.origin = nullptr;
}

}  // namespace

void Storage::finish() {
  if (!deferred) return;
  const std::shared_ptr<const Deferred> recipe = deferred;
  const auto label = recipe->as_its_op();
  adopt(*this, recipe->compute());
}

Tensor defer(Shape shape, DType dtype, Device device, std::shared_ptr<const Deferred> recipe) {
  if (!execution().fuse) return recipe->compute();
  Tensor tensor = make_unfilled(std::move(shape), dtype, device);
  tensor.impl().storage->deferred = std::move(recipe);
  note_pending_work(tensor.impl().storage);
  return tensor;
}

bool may_defer(const Tensor& x) {
  const Context& context = thread_context();
  return context.execution.fuse && !context.in_kernel && !is_shared(x) &&
         (context.model != nullptr || context.work.backward || x.impl().provenance.learned || x.impl().node != nullptr);
}

// A view of a deferred tensor computes it first, so a recipe always describes the whole tensor.
std::shared_ptr<const Deferred> any_recipe_of(const Tensor& tensor) { return tensor.impl().storage->deferred; }

void fulfil(const Tensor& deferred, const Tensor& result) { adopt(*deferred.impl().storage, result); }

}  // namespace mezzo
