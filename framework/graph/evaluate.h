// Where pending nodes run. evaluate() picks what one kernel should do, lower() makes a Program of that, and the CPU
// interprets it while a GPU compiles it.

#pragma once

#include <functional>

#include "mezzo/framework/graph/program.h"

namespace mezzo {

// Returns the request's partial sums, as FP32 [groups, parts, terms, width].
Tensor evaluate(Request request);

// x will be read soon, so a kernel that loads the same tensors may as well store it (horizontal fusion).
void expect_read(const Tensor& x);

// Op by op, a result that nobody reads still raises the overflow flag. So x's node is held until it has been checked:
// by a kernel that computes it, by check_discarded() once x is gone, or by finish_checks().
void check_even_if_discarded(const Tensor& x);
void check_discarded();
void finish_checks();

// Sees each program that this thread runs, for tests.
std::function<void(const Program&)>& program_watcher();

}  // namespace mezzo
