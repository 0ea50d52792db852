#include <array>

#include "mezzo/framework/data/batch_task.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

void augment_op(const RandAugmentPass& pass) {
  constexpr int kLevels = RandAugmentOp::kLevels;
  const int pixels = pass.height * pass.width;
  std::array<int, size_t{3} * kLevels> counts{};
  std::array<uint8_t, counts.size()> levels{};
  for (int i = 0; pass.edit.counts_levels() && i < pixels * pass.channels; ++i)
    ++counts[i % pass.channels * kLevels + pass.from[i]];
  for (int i = 0; pass.edit.maps_levels() && i < pass.channels * kLevels; ++i)
    levels[i] = pass.edit.new_level(counts.data(), pass.channels, i / kLevels, i % kLevels);
  for (int pixel = 0; pixel < pixels; ++pixel) pass.write_pixel(pixel, levels.data());
}

}  // namespace

void make_batch(Cpu, const BatchTask& task) {
  parallel_for(task.with_op != nullptr ? task.sampling.batch_size : 0, 1, [&](int64_t slot, int64_t) {
    const Draw draw = task.draw(slot);
    for (int number = 0; draw.image >= 0 && number < RandAugmentOp::kPerImage; ++number)
      augment_op(task.rand_augment_pass(draw, slot, number));
  });
  parallel_for(task.sampling.batch_size, 1, [&](int64_t slot, int64_t) {
    const BatchTask::Sources sources = task.sources_of(slot);
    if (task.out_labels != nullptr) task.out_labels[slot] = task.label_of(sources.own);
    for (int64_t index = 0; index < task.classes; ++index) task.write_target(sources, index);
    for (int row = 0; row < task.height; ++row) {
      for (int column = 0; column < task.width; ++column) task.write_pixel(sources, row, column);
    }
  });
  ++*task.cursor;
}

}  // namespace mezzo
