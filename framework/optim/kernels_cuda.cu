#include "mezzo/framework/optim/kernels.h"
#include "mezzo/framework/tensor/addend.cuh"
#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {
namespace {

// Four floats make a 16-byte access, and divide the length of every flat tensor.
constexpr int kWidth = 4;
constexpr int kFloatsInLine = 32;

__device__ int32_t slot_at(const StepMemory& step, int64_t offset) {
  return step.slots.slot_of_block[offset / ModelState::kBlock];
}

// One parameter's GradientTerms.
struct Terms {
  DeviceAddend addends[kMostGradientTerms];
  int64_t begin;  // in the flat tensors
  int64_t count;
  bool has_total;  // else the total is 0, and need be neither read nor cleared
};

// As many as fit in 4 KB of a kernel's arguments.
struct TermsBatch {
  static constexpr int kCapacity = 38;
  Terms of_slot[kCapacity];
};

// A block for each, since one block would read the arguments one after another.
__global__ void list_terms_kernel(const __grid_constant__ TermsBatch batch, Terms* table, float* reached) {
  Terms terms = batch.of_slot[blockIdx.x];
  await_inputs();
  terms.has_total = !terms.addends[0].values || reached[blockIdx.x] > 0;
  if (terms.addends[0].values) reached[blockIdx.x] = 1;
  table[blockIdx.x] = terms;
}

__device__ const Terms kOnlyTotal{.has_total = true};

__device__ __forceinline__ const Terms& terms_of(const StepMemory& step, int32_t slot) {
  return step.terms != nullptr ? static_cast<const Terms*>(step.terms)[slot] : kOnlyTotal;
}
__device__ __forceinline__ bool has_total(const StepMemory& step, const Terms& terms) {
  return step.gradients != nullptr && terms.has_total;
}

// It adds in the order that accumulate() would.
template <int N>
__device__ __forceinline__ Floats<N> gradients_at(const StepMemory& step, const Terms& terms, int64_t offset) {
  Floats<N> sums = has_total(step, terms) ? load_pack<N>(step.gradients + offset) : Floats<N>{};
  const int64_t first = offset - terms.begin;
#pragma unroll
  for (const DeviceAddend& addend : terms.addends) {
    if (!addend.values || first >= terms.count) break;
    const int64_t source = addend.source_of(first);
    if (source < 0) continue;
    Floats<N> values;
    if (first + N <= terms.count) {
      values = addend.values.load<N>(source);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = first + i < terms.count ? addend.values.get(source + i) : 0;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += values[i];
  }
  return sums;
}

// A gradient's address is known only once its slot is. So both are brought into L2 for a later thread, which most
// likely has the same terms.
__device__ __forceinline__ void prefetch_gradients(const StepMemory& step, const Terms& terms, int64_t offset) {
  if (offset % ModelState::kBlock != 0 || offset - terms.begin >= terms.count) return;
  if (offset % (kFloatsInLine * ModelState::kBlock) == 0)
    prefetch_line(step.slots.slot_of_block + offset / ModelState::kBlock);
  for (const DeviceAddend& addend : terms.addends) {
    if (addend.values && addend.places == nullptr) addend.values.prefetch(offset - terms.begin);
  }
}

__global__ void scan_kernel(const __grid_constant__ StepMemory step, Scan* scans) {
  await_inputs();
  if (blockIdx.x == 0 && threadIdx.x == 0) step.note_backward_overflow();
  const float inverse_scale = 1 / step.state->scaler.scale;
  double squares = 0;
  for_each_index(step.weight_count / kPackSize, [&](int64_t pack) {
    const int32_t slot = slot_at(step, pack * kPackSize);
    if (slot < 0) return;
    const Terms& terms = terms_of(step, slot);
    prefetch_gradients(step, terms, (pack + 2 * gridDim.x * kBlockThreads) * kPackSize);
    const Floats<kPackSize> gradients = gradients_at<kPackSize>(step, terms, pack * kPackSize);
    const auto sample = GradientSample::of<kPackSize>(gradients.at, inverse_scale);
    squares += sample.squares;
    step.slots.note(slot, sample.largest);
  });
  float tainted = 0;
  for_each_index(step.buffer_count, [&](int64_t i) { tainted += taint_of_change(step.staged[i], step.committed[i]); });
  const Scan scan{block_reduce(squares), block_reduce(tainted)};
  if (threadIdx.x == 0) scans[blockIdx.x] = scan;
}

// Every thread decides, on a copy of its own, and plans some slots.
__global__ void decide_kernel(const __grid_constant__ StepMemory step, const Scan* scans, int scan_count, bool dry) {
  await_inputs();
  StepState state = *step.state;
  Scan total{};
  for_each_index(scan_count, [&](int64_t i) {
    total.gradient_squares += scans[i].gradient_squares;
    total.buffers_taint += scans[i].buffers_taint;
  });
  total = {block_reduce(total.gradient_squares), block_reduce(total.buffers_taint)};
  decide(state, step.limits, total);
  if (step.may_overflow(state)) {
    const auto gradient_at = [&](int32_t slot, int64_t i) { return gradients_at<1>(step, terms_of(step, slot), i)[0]; };
    int overflows = 0;
    for_each_index(step.weight_count / ModelState::kBlock,
                   [&](int64_t block) { overflows |= step.update_overflows(block, state.decision, gradient_at); });
    if (block_reduce(overflows) > 0) {
      state = *step.state;
      state.bad_update = true;
      decide(state, step.limits, total);
    }
  }
  int faint = 0;
  for_each_index(step.slots.count, [&](int64_t slot) { faint += step.slots.plan(slot, state.decision, dry); });
  faint = block_reduce(faint);
  if (threadIdx.x == 0) step.publish(state, faint, dry);
}

// What nearly every update reads. It is loaded before the slot is known, so that the two waits overlap.
struct Loaded {
  Floats<kWidth> weights;
  Floats<kWidth> first;
  Floats<kWidth> second;
};

__device__ void update_pack(const StepMemory& step, const SlotStep& own, const Terms& terms, const Decision& decision,
                            DeviceElements low_copies, int64_t offset, Loaded loaded) {
  auto& [weights, first, second] = loaded;
  if (own.is_fused()) {
    const bool has_second = own.kind == UpdateRule::Kind::kAdamW;
    const Floats<kWidth> gradients = gradients_at<kWidth>(step, terms, offset);
    for (int i = 0; i < kWidth; ++i) own.move(decision.true_gradient(gradients[i]), weights[i], first[i], second[i]);
    store_pack(step.masters + offset, weights);
    store_pack(step.first + offset, first);
    if (has_second) store_pack(step.second + offset, second);
  }
  if (own.moves && low_copies) low_copies.store(offset, weights);
  if (!own.averaged) return;
  Floats<kWidth> average = decision.earlier_updates == 0 ? weights : load_pack<kWidth>(step.average + offset);
  for (int i = 0; i < kWidth; ++i) average[i] = own.followed(average[i], weights[i]);
  store_pack(step.average + offset, average);
}

__global__ void __launch_bounds__(kBlockThreads, 4)
    commit_kernel(const __grid_constant__ StepMemory step, DeviceElements low_copies) {
  // Each thread has few bytes in flight. Prefetches for the blocks that come a little later make up for that.
  constexpr int kAhead = 1 << 19;
  await_inputs();
  const Decision decision = step.state->decision;
  for_each_index(step.weight_count / kWidth, [&](int64_t pack) {
    const auto load = [&](const float* flat) {
      return flat != nullptr ? load_pack<kWidth>(flat + pack * kWidth) : Floats<kWidth>{};
    };
    const int32_t slot = slot_at(step, pack * kWidth);
    Loaded loaded{load(step.masters), load(step.first), load(step.second)};
    asm volatile("" ::: "memory");  // or the compiler would move the loads below the branch
    if (slot < 0) return;
    const Terms& terms = terms_of(step, slot);
    prefetch_gradients(step, terms, pack * kWidth + kAhead);
    if (const int64_t ahead = pack * kWidth + kAhead; ahead % kFloatsInLine == 0 && ahead < step.weight_count) {
      for (const float* flat : {step.masters, step.first, step.second}) {
        if (flat != nullptr) prefetch_line(flat + ahead);
      }
    }
    if (decision.update)
      update_pack(step, SlotStep(step.slots.steps[slot]), terms, decision, low_copies, pack * kWidth, loaded);
    if (has_total(step, terms)) store_pack(step.gradients + pack * kWidth, Floats<kWidth>{});
  });
  for_each_index(step.buffer_count, [&](int64_t i) {
    if (decision.update) {
      step.committed[i] = step.staged[i];
    } else {
      step.staged[i] = step.committed[i];
    }
  });
}

Grid grid_for_step(const StepMemory& step) { return grid_for(std::max(step.weight_count, step.buffer_count) / kWidth); }

}  // namespace

Tensor list_terms(Cuda, const GradientTerms& terms, const Tensor& reached) {
  Tensor table = Tensor::empty({std::ssize(terms), sizeof(Terms)}, DType::kUInt8, reached.device());
  for (size_t first = 0; first < terms.size(); first += TermsBatch::kCapacity) {
    const auto count = static_cast<unsigned>(std::min<size_t>(terms.size() - first, TermsBatch::kCapacity));
    TermsBatch batch{};
    for (unsigned i = 0; i < count; ++i) {
      Terms& own = batch.of_slot[i];
      for (int place = 0; const Accumulation& term : terms[first + i]) {
        own.addends[place++] = DeviceAddend(term);
        own.begin = term.total.impl().byte_offset / size_of(DType::kFloat32);
        own.count = term.total.numel();
      }
    }
    launch(list_terms_kernel, {count, 1}, batch, table.data<Terms>() + first, reached.data<float>() + first);
  }
  return table;
}

Tensor scan_step(Cuda, const StepMemory& step, Device device) {
  constexpr int kScansPerSm = 5;  // as many as its registers let run at once
  const unsigned count = std::min<unsigned>(grid_for_step(step).blocks.x, cuda_context().sm_count * kScansPerSm);
  Tensor scans = Tensor::empty({count, sizeof(Scan)}, DType::kUInt8, device);
  launch(scan_kernel, {count}, step, scans.data<Scan>());
  return scans;
}

void decide_step(Cuda, const StepMemory& step, const Tensor& scans, bool dry) {
  launch(decide_kernel, {1}, step, scans.data<Scan>(), static_cast<int>(scans.size(0)), dry);
}

void commit_step(Cuda, const StepMemory& step, const Tensor& low_copies) {
  launch(commit_kernel, grid_for_step(step), step, DeviceElements(low_copies));
}

MEZZO_GPU_PASS(LossNote);
MEZZO_GPU_PASS(ExchangePass);
MEZZO_GPU_PASS(SlotPass);
MEZZO_GPU_PASS(Fp8Pass);
MEZZO_GPU_PASS(BufferPass);
MEZZO_GPU_PASS(DrawsPass);
MEZZO_GPU_PASS(PartnerPass);
MEZZO_GPU_PASS(RetunePass);
MEZZO_GPU_PASS(ShardPass);

}  // namespace mezzo
