// Where light nodes run. A request goes through these passes until one has done it:
//   1. horizontal fusion adds the expected reads to it;
//   2. the patterns try it as the epilogue of a tuned kernel (patterns.h);
//   3. the sums that wait for a pass over the same tensors join it (waiting_sums.h);
//   4. generic fusion lowers it to one Program, which the CPU interprets and a GPU compiles (program.h);
//   5. it runs op by op, as everything does with fusion off (op_by_op.h).

#pragma once

#include <functional>

#include "mezzo/framework/graph/program.h"

namespace mezzo {

// Returns the request's partial sums, as FP32 [groups, parts, terms, width].
Tensor evaluate(Request request);

// x will be read soon, so a kernel that loads the same tensors may as well store it (horizontal fusion).
void expect_read(const Tensor& x);
// Those that are still pending.
std::vector<Tensor> expected_reads();

// Op by op, a result that nobody reads still raises the overflow flag. So x's node is held until it has been checked:
// by a kernel that computes it, by check_discarded() once x is gone, or by finish_checks().
void check_even_if_discarded(const Tensor& x);
void check_discarded();
void finish_checks();

// Sees each program that this thread runs, for tests.
std::function<void(const Program&)>& program_watcher();

}  // namespace mezzo
