// The table of ops that, written out, run as one. A row names the last of them.

#include "mezzo/ops/fusion/rewrites.h"

namespace mezzo {
namespace {

constexpr std::pair<Op, Rewrite> kRewrites[] = {
    {Op::kMatmul, rewrite_attention},
    {Op::kAttention, merge_projections},
};

[[maybe_unused]] const bool kAreAdded = [] {
  for (const auto& [op, rewrite] : kRewrites) add_rewrite(op, rewrite);
  return true;
}();

}  // namespace
}  // namespace mezzo
