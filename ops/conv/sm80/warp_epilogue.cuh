#pragma once

// What becomes of a warp's products of 32 pixels, which is a warp tile. Batch norm's work rides on them while they are
// in registers.

#include "mezzo/ops/batch_norm/norm_packs.cuh"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/conv/sm80/gather.cuh"

namespace mezzo {

inline constexpr int kMaxGatherWarps = 12;
// A lane holds pixels lane_row() + 8 * row of the warp tile.
inline constexpr int kRowsPerLane = 4;

enum class EpilogueKind : uint8_t { kStore, kMoments, kGate };

// Returns work(the task's epilogue, as a constant).
template <class Work>
auto with_epilogue_of(const ConvTask& task, Work work) {
  if (!task.with_sums) return work(std::integral_constant<EpilogueKind, EpilogueKind::kStore>{});
  if (task.pass == ConvPass::kForward) return work(std::integral_constant<EpilogueKind, EpilogueKind::kMoments>{});
  return work(std::integral_constant<EpilogueKind, EpilogueKind::kGate>{});
}

// Channels are dealt to mma's columns so that each lane ends up with packs of neighbours.
template <int kTiles>
struct Tiling {
  static constexpr int kChannels = kTiles * 8;
  static constexpr int kPack = kTiles == 2 ? 4 : 8;
  static constexpr int kPacks = kTiles * 2 / kPack;

  __device__ static int channel_of(int pack) { return (pack * 4 + lane_column()) * kPack; }
  __device__ static int tile_of(int channel) { return channel / (4 * kPack) * (kPack / 2) + channel % kPack / 2; }
  __device__ static int column_of(int channel) { return channel / kPack % 4 * 2 + channel % 2; }
};

// blockIdx.x picks the block of channels, and the part of the sums.
template <class T>
struct WarpTileResult {
  WarpTileResult(const ConvTask& task, const WithSums& result, int blocks_of_channels)
      : values(result.values.data<T>()),
        partial_sums(data_or_null<float>(result.partial_sums)),
        epilogue(task.epilogue),
        channels(static_cast<int>(result.values.size(-1))),
        pixels(static_cast<unsigned>(result.values.numel() / channels)),
        channel_blocks(blocks_of_channels) {}

  __device__ int part() const { return blockIdx.x / channel_blocks; }
  __device__ int parts() const { return gridDim.x / channel_blocks; }

  T* values;
  float* partial_sums;
  DeviceBackwardEpilogue<T> epilogue;
  int channels;
  unsigned pixels;
  int channel_blocks;
};

template <class T, int kTiles, EpilogueKind kEpilogue>
class WarpEpilogue {
  using Tiles = Tiling<kTiles>;
  static constexpr int N = Tiles::kPack;

 public:
  using Sums = float[2][kTiles][4];
  using Rows = int[kRowsPerLane];  // pixels, of which those outside the result are left out
  using GateInputs = typename DeviceBackwardEpilogue<T>::template Loaded<N>[kRowsPerLane];

  __device__ __forceinline__ explicit WarpEpilogue(const WarpTileResult<T>& result)
      : first_channel(blockIdx.x % result.channel_blocks * Tiles::kChannels), result_(result) {}

  // A barrier must follow.
  __device__ __forceinline__ void stage_coefficients() const {
    if constexpr (kEpilogue == EpilogueKind::kGate) {
      for (int i = threadIdx.x; i < kInverseDeviation * Tiles::kChannels; i += blockDim.x) {
        const int channel = min(first_channel + i % Tiles::kChannels, result_.channels - 1);
        coefficients()[i] = __ldcg(result_.epilogue.coefficients + i / Tiles::kChannels * result_.channels + channel);
      }
    }
  }

  __device__ __forceinline__ void load_gate(int pack, const Rows& rows, GateInputs& inputs) const {
    if constexpr (kEpilogue == EpilogueKind::kGate)
      each_row(pack, rows, [&](int row, int offset) { result_.epilogue.load(inputs[row], {offset, rows[row]}); });
  }

  // The product rounds to T before batch norm sees it, as it would if it were stored first.
  __device__ __forceinline__ void store(int pack, const Rows& rows, const Sums& sums, const GateInputs& inputs) {
    const auto run_gemm = [&](int row) {
      Floats<N> values;
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = sums[row / 2][(pack * N + j) / 2][row % 2 * 2 + j % 2];
      return narrow<T>(values);
    };
    Pack<T, N> products[kRowsPerLane];
#pragma unroll
    for (int row = 0; row < kRowsPerLane; ++row) products[row] = run_gemm(row);
    if constexpr (kEpilogue == EpilogueKind::kGate) {
      const NormPack<N> norm(coefficients(), Tiles::kChannels, Tiles::channel_of(pack));
      each_row(pack, rows, [&](int row, int offset) {
        store_pack(result_.values + offset, result_.epilogue.pass(products[row], inputs[row], norm, totals_[pack]));
      });
    } else {
      each_row(pack, rows, [&](int row, int offset) {
        store_pack(result_.values + offset, products[row]);
        if constexpr (kEpilogue == EpilogueKind::kMoments) totals_[pack].add_moments(widen(products[row]));
      });
    }
  }

  // Adds up the lanes' sums in a fixed order, and stores them as this block's part.
  __device__ __forceinline__ void store_sums() const {
    if constexpr (kEpilogue != EpilogueKind::kStore) {
      __shared__ float of_warp[kMaxGatherWarps][2][Tiles::kChannels];
#pragma unroll
      for (int i = 0; i < Tiles::kPacks * N * 2; ++i) {
        const int pack = i / (2 * N);
        const int element = i / 2 % N;
        float value = i % 2 == 0 ? totals_[pack].first[element] : totals_[pack].second[element];
        for (int step = 4; step < kWarpSize; step *= 2) value += __shfl_xor_sync(kFullWarp, value, step);
        if (lane_row() == 0) of_warp[threadIdx.x / kWarpSize][i % 2][Tiles::channel_of(pack) + element] = value;
      }
      __syncthreads();
      const int which = threadIdx.x / Tiles::kChannels;
      const int channel = threadIdx.x % Tiles::kChannels;
      if (which >= 2 || first_channel + channel >= result_.channels) return;
      float total = 0;
      for (unsigned warp = 0; warp < blockDim.x / kWarpSize; ++warp) total += of_warp[warp][which][channel];
      result_.partial_sums[(result_.part() * 2 + which) * result_.channels + first_channel + channel] = total;
    }
  }

  const int first_channel;

 private:
  __device__ __forceinline__ static float* coefficients() {
    __shared__ __align__(16) float table[kInverseDeviation * Tiles::kChannels];
    return table;
  }

  template <class Work>
  __device__ __forceinline__ void each_row(int pack, const Rows& rows, Work work) const {
    const int channel = first_channel + Tiles::channel_of(pack);
    if (channel >= result_.channels) return;
#pragma unroll
    for (int row = 0; row < kRowsPerLane; ++row) {
      if (static_cast<unsigned>(rows[row]) < result_.pixels) work(row, rows[row] * result_.channels + channel);
    }
  }

  const WarpTileResult<T>& result_;
  SumsPack<N> totals_[Tiles::kPacks];
};

// From a pixel for each lane.
__device__ __forceinline__ void share_rows(int own_pixel, int (&rows)[kRowsPerLane]) {
#pragma unroll
  for (int row = 0; row < kRowsPerLane; ++row) rows[row] = __shfl_sync(kFullWarp, own_pixel, lane_row() + 8 * row);
}

}  // namespace mezzo
