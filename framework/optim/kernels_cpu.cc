#include <algorithm>
#include <span>

#include "mezzo/framework/optim/kernels.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {
namespace {

constexpr int64_t kGrain = 1 << 14;
constexpr int64_t kBlock = ModelState::kBlock;

void update_block(const StepMemory& step, const SlotStep& own, const Decision& decision, int64_t block) {
  float unused = 0;
  if (own.is_fused()) {
    for (int64_t i = block; i < block + kBlock; ++i) {
      own.move(decision.true_gradient(step.gradients[i]), step.masters[i], step.first[i],
               own.kind == UpdateRule::Kind::kAdamW ? step.second[i] : unused);
    }
  }
  if (!own.averaged) return;
  for (int64_t i = block; i < block + kBlock; ++i)
    step.average[i] = decision.earlier_updates == 0 ? step.masters[i] : own.followed(step.average[i], step.masters[i]);
}

}  // namespace

Tensor scan_step(Cpu, const StepMemory& step, Device) {
  step.note_backward_overflow();
  const float inverse_scale = 1 / step.state->scaler.scale;
  Tensor result = Tensor::empty({ceil_div(step.weight_count, kGrain), sizeof(Scan)}, DType::kUInt8);
  auto* scans = result.data<Scan>();
  parallel_for(step.weight_count, kGrain, [&](int64_t begin, int64_t end) {
    Scan& scan = scans[begin / kGrain] = {};
    for (int64_t block = begin; block < end; block += kBlock) {
      const int32_t slot = step.slots.slot_of_block[block / kBlock];
      if (slot < 0) continue;
      const auto sample = GradientSample::of<kBlock>(step.gradients + block, inverse_scale);
      scan.gradient_squares += sample.squares;
      step.slots.note(slot, sample.largest);
    }
  });
  for (int64_t i = 0; i < step.buffer_count; ++i)
    scans[0].buffers_taint += taint_of_change(step.staged[i], step.committed[i]);
  return result;
}

void decide_step(Cpu, const StepMemory& step, const Tensor& scans, bool dry) {
  Scan total{};
  for (const Scan& scan : std::span(scans.data<Scan>(), scans.size(0)))
    total = {total.gradient_squares + scan.gradient_squares, total.buffers_taint + scan.buffers_taint};
  StepState state = *step.state;
  decide(state, step.limits, total);
  for (int64_t block = 0; step.may_overflow(state) && block < step.weight_count / kBlock; ++block) {
    if (!step.update_overflows(block, state.decision, [&](int32_t, int64_t i) { return step.gradients[i]; })) continue;
    state = *step.state;
    state.bad_update = true;
    decide(state, step.limits, total);
  }
  int32_t faint = 0;
  for (int64_t slot = 0; slot < step.slots.count; ++slot) faint += step.slots.plan(slot, state.decision, dry) ? 1 : 0;
  step.publish(state, faint, dry);
}

void commit_step(Cpu, const StepMemory& step, const Tensor& low_copies) {
  const Decision decision = step.state->decision;
  const Elements copies(low_copies);
  parallel_for(step.weight_count, kGrain, [&](int64_t begin, int64_t end) {
    bool has_any = false;
    for (int64_t block = begin; block < end; block += kBlock) {
      const int32_t slot = step.slots.slot_of_block[block / kBlock];
      if (slot < 0) continue;
      if (decision.update) update_block(step, SlotStep(step.slots.steps[slot]), decision, block);
      std::fill_n(step.gradients + block, kBlock, 0.0F);
      has_any = true;
    }
    if (copies && decision.update && has_any) copies.write(begin, {step.masters + begin, step.masters + end});
  });
  std::copy_n(decision.update ? step.staged : step.committed, step.buffer_count,
              decision.update ? step.committed : step.staged);
}

}  // namespace mezzo
