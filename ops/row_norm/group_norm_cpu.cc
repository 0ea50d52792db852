#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/ops/row_norm/group_kernels.h"

namespace mezzo {
namespace {

struct LoneThread {
  static constexpr int rank = 0;
  static constexpr int size = 1;
  static double sum(double own) { return own; }
};

template <class Work>
void run_groups(const Work& work) {
  parallel_for(work.sums.groups, 256, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) work(LoneThread(), group);
  });
}

}  // namespace

void for_each_group(Cpu, const GroupMoments& work) { run_groups(work); }
void for_each_group(Cpu, const GroupGradientMeans& work) { run_groups(work); }

}  // namespace mezzo
