#pragma once

#include <memory>

#include "mezzo/framework/runtime/scoped.h"
#include "mezzo/framework/runtime/work.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct Request;

// The recipe for a tensor that has not been computed. This is how ops fuse: one that knows the recipe of its input
// does that work inside its own kernel. Any other just reads the tensor, which runs the recipe.
class Deferred {
 public:
  virtual ~Deferred() = default;
  // A newly allocated tensor with the result.
  virtual Tensor compute() const = 0;
  // As cast(result, dtype), for a recipe that can write that type itself and watch it for overflow. Else undefined.
  virtual Tensor compute_as(const Tensor& /*result*/, DType /*dtype*/) const { return {}; }
  // Fulfils `result`, and raises the overflow flag if it holds inf or NaN. False if it cannot.
  virtual bool compute_checked(const Tensor& /*result*/) const { return false; }
  // Whether it reads a stand-in that is about to be written anyway.
  virtual bool awaits_stand_in() const { return false; }
  // Fulfils what the request stores, if its kernel has those nodes on `result` as an epilogue. Else false.
  virtual bool compute_with_readers(const Tensor& /*result*/, const Request&) const { return false; }
  // Whether a later op may look through it, and run something else in its place; see origin.h.
  virtual bool keeps_origin() const { return false; }
  // Whether it stays pending through a reshape.
  virtual bool takes_any_shape() const { return false; }

  // Within this, kernels run as the op that made the recipe would have run them, and count as its work.
  struct AsItsOp {
    Scoped<WorkLabel> label;
    Scoped<ExecutionOptions> options;
    Scoped<uint64_t> stamp;
  };
  AsItsOp as_its_op() const {
    Context& context = thread_context();
    return {{context.work, label_}, {context.execution, options_}, {context.stamp, stamp_}};
  }
  uint64_t stamp() const { return stamp_; }
  const WorkLabel& label() const { return label_; }

 private:
  WorkLabel label_ = thread_context().work;
  ExecutionOptions options_ = execution();
  uint64_t stamp_ = thread_context().stamp;
};

// A tensor that `recipe` computes when it is first read; at once, if fusion is off.
Tensor defer(Shape shape, DType dtype, Device device, std::shared_ptr<const Deferred> recipe);

inline Tensor defer_like(const Tensor& other, std::shared_ptr<const Deferred> recipe) {
  return defer(other.shape(), other.dtype(), other.device(), std::move(recipe));
}

// Whether an op on x is part of a model. Other work is done at once, since threads may go on to share its result.
bool may_defer(const Tensor& x);

// Null once the tensor has been computed.
std::shared_ptr<const Deferred> any_recipe_of(const Tensor& tensor);

template <class Recipe>
std::shared_ptr<const Recipe> recipe_of(const Tensor& tensor) {
  return std::dynamic_pointer_cast<const Recipe>(any_recipe_of(tensor));
}

// Gives a deferred tensor the memory of `result`, which was computed in place of its recipe.
void fulfil(const Tensor& deferred, const Tensor& result);

// Runs the tensor's recipe now, if it has one.
inline void materialize(const Tensor& tensor) { tensor.data<const void>(); }

}  // namespace mezzo
