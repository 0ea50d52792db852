// The table of ops that, written out, run as one. A row names the last of them.

#include "mezzo/framework/autograd/origin.h"
#include "mezzo/ops/fusion/written_attention.h"

namespace mezzo {
namespace {

constexpr std::pair<Op, Rewrite> kRewrites[] = {{Op::kMatmul, rewrite_attention}};

[[maybe_unused]] const bool kAreAdded = [] {
  for (const auto& [op, rewrite] : kRewrites) add_rewrite(op, rewrite);
  return true;
}();

}  // namespace
}  // namespace mezzo
