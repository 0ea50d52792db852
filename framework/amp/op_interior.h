#pragma once

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/runtime/work.h"

namespace mezzo {

// For an op that is built from others. Within its scope they follow their inputs' types, and neither the tape, blame
// nor a profile sees them as ops of their own.
class [[nodiscard]] OpInterior {
  NoGrad no_grad_;
  PrecisionScope no_policy_{PrecisionPolicy()};
  Scoped<bool> own_types_{everything_in_fp32(), false};
  Scoped<Observer*> unobserved_{thread_context().observer, nullptr};
  Scoped<bool> one_op_{thread_context().work.settled, true};
};

}  // namespace mezzo
