#include "mezzo/framework/optim/kernels.h"
#include "mezzo/framework/tensor/addend.cuh"
#include "mezzo/framework/tensor/pass.cuh"

namespace mezzo {
namespace {

// Four floats make a 16-byte access, and divide the length of every flat tensor.
constexpr int kWidth = 4;
// Finding a parameter's gradient and its step takes more instructions than moving a pack. So in a model of at least so
// many weights, a thread takes several packs of one parameter.
constexpr int64_t kManyWeights = 1 << 22;
constexpr int kScannedPacks = 4;
constexpr int kCommittedPacks = 2;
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

// A kernel's arguments may take 32 KB.
struct TermsBatch {
  static constexpr int kCapacity = 128;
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

// A thread's packs of N elements. Each lies a warp's packs behind the one before.
template <int N, int kPacks>
struct OwnPacks {
  static constexpr int kStride = kWarpSize * N;

  // Calls work(the pack's number, its offset).
  template <class Work>
  __device__ __forceinline__ void each(Work work) const {
#pragma unroll
    for (int pack = 0; pack < kPacks; ++pack) work(pack, offset + pack * kStride);
  }

  struct Values {
    __device__ Floats<N>& operator[](int pack) { return at[pack]; }

    Floats<N> at[kPacks];
  };
  // Zeros for null.
  __device__ __forceinline__ Values load(const float* flat) const {
    Values values{};
    if (flat != nullptr) each([&](int pack, int64_t place) { values[pack] = load_pack<N>(flat + place); });
    return values;
  }

  // It adds in the order that accumulate() would. Only a single pack may reach past the parameter's end.
  __device__ __forceinline__ Values gradients(const StepMemory& step) const {
    const Terms terms = terms_of(step, slot);
    Values sums = load(has_total(step, terms) ? step.gradients : nullptr);
    const int64_t left = terms.begin + terms.count - offset;
#pragma unroll
    for (const DeviceAddend& addend : terms.addends) {
      if (!addend.values || left <= 0) break;
      int64_t sources[kPacks];
      each([&](int pack, int64_t place) { sources[pack] = addend.source_of(place - terms.begin); });
      addend.values.with_type([&]<class T>(const T* data) {
        Pack<T, N> loaded[kPacks] = {};
        each([&](int pack, int64_t) {
          if (sources[pack] < 0) return;
          if (kPacks > 1 || left >= N) {
            loaded[pack] = load_pack<N>(data + sources[pack]);
          } else {
#pragma unroll
            for (int i = 0; i < N; ++i) loaded[pack][i] = i < left ? data[sources[pack] + i] : T();
          }
        });
        each([&](int pack, int64_t) {
          const Floats<N> values = widen(loaded[pack]);
#pragma unroll
          for (int i = 0; i < N; ++i) sums[pack][i] += values[i];
        });
      });
    }
    return sums;
  }

  int32_t slot;
  int64_t offset;
};

// Calls work(OwnPacks) for all that the optimizer owns: with kPacks inside a parameter, and with single ones where it
// ends.
template <int N, int kPacks, class Work>
__device__ __forceinline__ void for_each_pack(const StepMemory& step, Work work) {
  constexpr int64_t kAhead = 1 << 22;
  constexpr int kStride = OwnPacks<N, kPacks>::kStride;
  for_each_index(ceil_div(step.weight_count, kPacks * kStride) * kWarpSize, [&](int64_t thread) {
    const int64_t begin = thread / kWarpSize * kPacks * kStride;
    const int64_t end = min(begin + kPacks * kStride, step.weight_count);
    int64_t offset = begin + thread % kWarpSize * N;
    if (offset % (kFloatsInLine * ModelState::kBlock) == 0 && offset + kAhead < step.weight_count)
      prefetch_line(step.slots.slot_of_block + (offset + kAhead) / ModelState::kBlock);
    if (kPacks > 1 && end < step.weight_count) {
      const int32_t slot = slot_at(step, begin);
      if (slot == slot_at(step, end) && slot >= 0) return work(OwnPacks<N, kPacks>{slot, offset});
    }
#pragma unroll 1
    for (; offset < end; offset += kStride) {
      if (const int32_t slot = slot_at(step, offset); slot >= 0) work(OwnPacks<N, 1>{slot, offset});
    }
  });
}

constexpr int kScansPerSm = 3;

template <int kPacks>
__global__ void __launch_bounds__(kBlockThreads, kScansPerSm)
    scan_kernel(const __grid_constant__ StepMemory step, Scan* scans) {
  if (threadIdx.x == 0) prefetch_line(step.state);
  await_inputs();
  if (blockIdx.x == 0 && threadIdx.x == 0) step.note_backward_overflow();
  const float inverse_scale = 1 / step.state->scaler.scale;
  double squares = 0;
  for_each_pack<kPackSize, kPacks>(step, [&](const auto& own) {
    auto gradients = own.gradients(step);
    float largest = 0;
    own.each([&](int pack, int64_t) {
      const auto sample = GradientSample::of<kPackSize>(gradients[pack].at, inverse_scale);
      squares += sample.squares;
      largest = fmaxf(largest, sample.largest);
    });
    step.slots.note(own.slot, largest);
  });
  float tainted = 0;
  for_each_index(step.buffer_count, [&](int64_t i) { tainted += taint_of_change(step.staged[i], step.committed[i]); });
  const Scan scan{block_reduce(squares), block_reduce(tainted)};
  if (threadIdx.x == 0) scans[blockIdx.x] = scan;
}

// Every thread decides, on a copy of its own, and plans some slots.
__global__ void decide_kernel(const __grid_constant__ StepMemory step, const Scan* scans, int scan_count, bool dry) {
  // These have left L2 since the last step, and can come back while the scan runs.
  for_each_index(step.slots.count, [&](int64_t slot) {
    for (const void* address : std::initializer_list<const void*>{step.slots.plans + slot, step.slots.plans + slot + 1,
                                                                  step.slots.counts + slot, step.slots.steps + slot})
      prefetch_line(address);
  });
  if (threadIdx.x == 0) prefetch_line(step.draws);
  await_inputs();
  StepState state = *step.state;
  Scan total{};
  for_each_index(scan_count, [&](int64_t i) {
    total.gradient_squares += scans[i].gradient_squares;
    total.buffers_taint += scans[i].buffers_taint;
  });
  total = {block_reduce(total.gradient_squares), block_reduce(total.buffers_taint)};
  decide(state, step.limits, total);
  if (step.may_overflow(state)) [[unlikely]] {
    const auto gradient_at = [&](int32_t slot, int64_t i) { return OwnPacks<1, 1>{slot, i}.gradients(step)[0][0]; };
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

template <int kPacks>
__device__ __forceinline__ void update_packs(const StepMemory& step, const Decision& decision,
                                             DeviceElements low_copies, const OwnPacks<kWidth, kPacks>& own) {
  const SlotStep rule = step.slots.steps[own.slot];
  auto weights = own.load(step.masters);
  if (rule.is_fused()) {
    const bool has_second = rule.kind == UpdateRule::Kind::kAdamW;
    auto first = own.load(step.first);
    auto second = own.load(has_second ? step.second : nullptr);
    auto gradients = own.gradients(step);
    own.each([&](int pack, int64_t offset) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i)
        rule.move(decision.true_gradient(gradients[pack][i]), weights[pack][i], first[pack][i], second[pack][i]);
      store_pack(step.masters + offset, weights[pack]);
      store_pack(step.first + offset, first[pack]);
      if (has_second) store_pack(step.second + offset, second[pack]);
    });
  }
  if (rule.moves && low_copies) own.each([&](int pack, int64_t offset) { low_copies.store(offset, weights[pack]); });
  if (!rule.averaged) return;
  auto average = decision.earlier_updates == 0 ? weights : own.load(step.average);
  own.each([&](int pack, int64_t offset) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) average[pack][i] = rule.followed(average[pack][i], weights[pack][i]);
    store_pack(step.average + offset, average[pack]);
  });
}

// An SM's next block starts only when a whole one has ended, so small ones keep more loads in flight.
constexpr int kCommitThreads = 128;

template <int kPacks>
__global__ void __launch_bounds__(kCommitThreads, 6)
    commit_kernel(const __grid_constant__ StepMemory step, DeviceElements low_copies) {
  // The block's lines are on their way while it finds their parameter.
  constexpr int kOfBlock = kCommitThreads * kPacks * kWidth;
  const int64_t line = int64_t{blockIdx.x} * kOfBlock + threadIdx.x * kFloatsInLine;
  for (const float* flat : {step.masters, step.first, step.second}) {
    if (flat != nullptr && threadIdx.x < kOfBlock / kFloatsInLine && line < step.weight_count)
      prefetch_line(flat + line);
  }
  await_inputs();
  const Decision decision = step.state->decision;
  for_each_pack<kWidth, kPacks>(step, [&](const auto& own) {
    if (decision.update) update_packs(step, decision, low_copies, own);
    if (has_total(step, terms_of(step, own.slot)))
      own.each([&](int, int64_t offset) { store_pack(step.gradients + offset, Floats<kWidth>{}); });
  });
  for_each_index(step.buffer_count, [&](int64_t i) {
    if (decision.update) {
      step.committed[i] = step.staged[i];
    } else {
      step.staged[i] = step.committed[i];
    }
  });
}

unsigned blocks_for_step(const StepMemory& step, int elements_each) {
  return std::max<unsigned>(ceil_div(std::max(step.weight_count, step.buffer_count), elements_each), 1);
}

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
  const unsigned count =
      std::min<unsigned>(blocks_for_step(step, kBlockThreads * kPackSize), cuda_context().sm_count * kScansPerSm);
  Tensor scans = Tensor::empty({count, sizeof(Scan)}, DType::kUInt8, device);
  launch(step.weight_count >= kManyWeights ? scan_kernel<kScannedPacks> : scan_kernel<1>, {count}, step,
         scans.data<Scan>());
  return scans;
}

void decide_step(Cuda, const StepMemory& step, const Tensor& scans, bool dry) {
  launch(decide_kernel, {1}, step, scans.data<Scan>(), static_cast<int>(scans.size(0)), dry);
}

void commit_step(Cuda, const StepMemory& step, const Tensor& low_copies) {
  const int packs = step.weight_count >= kManyWeights ? kCommittedPacks : 1;
  launch(packs > 1 ? commit_kernel<kCommittedPacks> : commit_kernel<1>,
         {blocks_for_step(step, kCommitThreads * packs * kWidth), kCommitThreads}, step, DeviceElements(low_copies));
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
