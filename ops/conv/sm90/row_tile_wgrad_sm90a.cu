// Our kernel for the gradient of 3x3 filters at stride 1 on compute capability 9.0. One thread streams row tiles of
// x and dy into shared memory, with a blank after each row, and a group for each row of the filter reads them in place.
// A block sums 64 channels of dy by 64 or 32 of x over its row tiles, and a second kernel adds the blocks' FP32 sums,
// so there are no atomics. Channels beyond the last arrive as zeros.

#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/matmul/sm90/tma.cuh"

namespace mezzo {
namespace {

constexpr int kFilter = 3;
constexpr int kRowTileStages = 3;

struct RowTiles {
  // The filter's three columns are three neighbouring pixels, so the last tap reads two beyond the row tile's own.
  constexpr int x_bytes() const { return round_up((length() + 2 * pitch + 2) * 2 * side, kSwizzleBytes); }
  constexpr int length() const { return round_up(rows * pitch, 16); }
  constexpr int stage_bytes() const { return length() * kRowBytes + x_bytes(); }
  constexpr int shared_bytes() const { return kSwizzleBytes + kRowTileStages * (stage_bytes() + 16); }

  int pitch;
  int rows;
  int in_image;
  int count;
  int in;
  int out;
  int side;  // channels of x to a block
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Starts sums += dy' * x over 16 pixels, where x is three tiles of kSide channels that lie one pixel apart.
template <class T, int kSide>
__device__ __forceinline__ void start_three_taps(float (&sums)[kFilter * kSide / 2], uint32_t dy, uint32_t x) {
  const uint64_t of_dy = SharedOperand<true>{dy}.describe(0);
  // Its swizzle, and in pieces the strides of eight pixels and of the tiles.
  constexpr uint64_t kPieces = kSide / kPackSize;
  const uint64_t of_x = uint64_t{kTileSide / kSide} << 62 | 8 * kPieces << 32 | kPieces << 16 | (x / 16 & 0x3FFF);
#define MEZZO_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MEZZO_16(i) MEZZO_4(i), MEZZO_4(i + 4), MEZZO_4(i + 8), MEZZO_4(i + 12)
#define MEZZO_48(i) MEZZO_16(i), MEZZO_16(i + 16), MEZZO_16(i + 32)
#define MEZZO_FIRST_48                                                                                   \
  " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26," \
  "%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define MEZZO_WGMMA(type)                                                                                            \
  if constexpr (kSide == kTileSide) {                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n192k16.f32." type "." type MEZZO_FIRST_48                         \
                 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71," \
                 "%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95}"  \
                 ", %96, %97, 1, 1, 1, 1, 1;"                                                                        \
                 : MEZZO_48(0), MEZZO_48(48)                                                                         \
                 : "l"(of_dy), "l"(of_x));                                                                           \
  } else {                                                                                                           \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32." type "." type MEZZO_FIRST_48                          \
                 "}, %48, %49, 1, 1, 1, 1, 1;"                                                                       \
                 : MEZZO_48(0)                                                                                       \
                 : "l"(of_dy), "l"(of_x));                                                                           \
  }
  if constexpr (std::is_same_v<T, __half>) {
    MEZZO_WGMMA("f16")
  } else {
    MEZZO_WGMMA("bf16")
  }
#undef MEZZO_WGMMA
#undef MEZZO_FIRST_48
#undef MEZZO_48
#undef MEZZO_16
#undef MEZZO_4
}

#endif

// blockIdx.x and y pick the channels of x and of dy, and z the row tiles.
template <class T, int kSide>
__global__ void __launch_bounds__(kFilter* kGroupThreads + kWarpSize, 1)
    row_tile_wgrad_kernel([[maybe_unused]] const __grid_constant__ CUtensorMap x,
                          [[maybe_unused]] const __grid_constant__ CUtensorMap dy, [[maybe_unused]] RowTiles row_tiles,
                          [[maybe_unused]] float* slices) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  constexpr int kPixelBytes = kSide * sizeof(T);
  const uint32_t start = start_of_tiles();
  const int stage_bytes = row_tiles.stage_bytes();
  const int dy_bytes = row_tiles.length() * kRowBytes;
  const auto filled = [&](int stage) { return Barrier{start + kRowTileStages * stage_bytes + stage * 8}; };
  const auto emptied = [&](int stage) { return filled(kRowTileStages + stage); };
  const auto each_row_tile = [&](auto work) {
    for (int row_tile = row_tiles.count - 1 - blockIdx.z, stage = 0, parity = 0; row_tile >= 0; row_tile -= gridDim.z) {
      work(row_tile, stage, parity);
      if (++stage == kRowTileStages) stage = 0, parity ^= 1;
    }
  };
  // No copy writes the ends of a stage's two parts.
  const int copied = row_tiles.rows * row_tiles.pitch * kRowBytes;
  const int copied_of_x = (row_tiles.rows + 2) * row_tiles.pitch * kPixelBytes;
  for (int stage = 0; stage < kRowTileStages; ++stage) {
    auto* words = static_cast<uint4*>(__cvta_shared_to_generic(start + stage * stage_bytes));
    for (int i = copied / 16 + threadIdx.x; i < dy_bytes / 16; i += blockDim.x) words[i] = {};
    for (int i = (dy_bytes + copied_of_x) / 16 + threadIdx.x; i < stage_bytes / 16; i += blockDim.x) words[i] = {};
  }
  if (threadIdx.x < kRowTileStages) filled(threadIdx.x).start(1), emptied(threadIdx.x).start(4 * kFilter);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  await_inputs();

  const int group = own_group();
  if (group == kFilter) {
    if (thread_in_group() != 0) return;
    return each_row_tile([&](int row_tile, int stage, int parity) {
      const int top = row_tile % row_tiles.in_image * row_tiles.rows;
      const int image = row_tile / row_tiles.in_image;
      const uint32_t to = start + stage * stage_bytes;
      emptied(stage).await(parity ^ 1);
      filled(stage).arrive_and_announce(copied + copied_of_x);
      copy_tile(to, dy, {static_cast<int>(blockIdx.y) * kTileSide, 0, top, image}, filled(stage));
      copy_tile(to + dy_bytes, x, {static_cast<int>(blockIdx.x) * kSide, -1, top - 1, image}, filled(stage));
    });
  }
  float sums[kFilter * kSide / 2] = {};
  each_row_tile([&](int, int stage, int parity) {
    const uint32_t from = start + stage * stage_bytes;
    filled(stage).await(parity);
    pin(sums);
#pragma unroll 1
    for (int pixel = 0; pixel < row_tiles.length(); pixel += 16) {
      wgmma_fence();
      start_three_taps<T, kSide>(sums, from + pixel * kRowBytes,
                                 from + dy_bytes + (group * row_tiles.pitch + pixel) * kPixelBytes);
      wgmma_commit();
    }
    wgmma_wait();
    pin(sums);
    if (threadIdx.x % kWarpSize == 0) emptied(stage).arrive_in(0);
  });
#pragma unroll
  for (int i = 0; i < kFilter * kSide / 2; i += 2) {
    const int filter =
        blockIdx.y * kTileSide + thread_in_group() / kWarpSize * 16 + i / 2 % 2 * 8 + threadIdx.x % kWarpSize / 4;
    const int tap = group * kFilter + i / (kSide / 2);
    const int channel = blockIdx.x * kSide + i % (kSide / 2) / 4 * 8 + threadIdx.x % 4 * 2;
    if (filter >= row_tiles.out || channel >= row_tiles.in) continue;
    store_pack(slices + ((blockIdx.z * row_tiles.out + filter) * kFilter * kFilter + tap) * row_tiles.in + channel,
               Floats<2>{sums[i], sums[i + 1]});
  }
#endif
}

// The height that fits and wastes least. With no rows, none fits.
RowTiles row_tiles_for(const ConvGeometry& geometry) {
  const auto& [batch, rows, columns, in, out, groups] = geometry;
  constexpr int kCostOfRowTile = 8;  // in pixels
  const auto cost = [](const RowTiles& row_tiles) {
    return row_tiles.in_image * (row_tiles.length() + kCostOfRowTile);
  };
  const int side = round_up(in, kTileSide / 2) % kTileSide == 0 ? kTileSide : kTileSide / 2;
  RowTiles best{};
  for (int height = 1; height <= std::min<int64_t>(rows.length, 64); ++height) {
    const auto in_image = static_cast<int>(ceil_div(rows.length, height));
    const RowTiles row_tiles{static_cast<int>(columns.length + 1),
                             height,
                             in_image,
                             static_cast<int>(batch * in_image),
                             static_cast<int>(in),
                             static_cast<int>(out),
                             side};
    if (row_tiles.shared_bytes() <= cuda_context().shared_memory_per_block &&
        (best.rows == 0 || cost(row_tiles) <= cost(best)))
      best = row_tiles;
  }
  return best;
}

CUtensorMap rows_of_images(const Tensor& images, int pitch, int rows, int side) {
  const Shape& shape = images.shape();
  return tiles_of(images.data(), {shape[3], shape[2], shape[1], shape[0]},
                  {1, shape[3], shape[3] * shape[2], shape[3] * shape[2] * shape[1]}, pitch, rows, side);
}

WithSums sum_row_tiles(const ConvTask& task, const RowTiles& row_tiles) {
  const int across = static_cast<int>(ceil_div(row_tiles.in, row_tiles.side));
  const int down = static_cast<int>(ceil_div(row_tiles.out, kTileSide));
  const int count = std::clamp(cuda_context().sm_count / (across * down), 1, row_tiles.count);
  const WithSums result = task.new_result();
  const Tensor slices = Tensor::empty({count, result.values.numel()}, DType::kFloat32, task.device);
  with_half_type(task.dtype, [&]<class T>(T) {
    auto* kernel =
        row_tiles.side == kTileSide ? row_tile_wgrad_kernel<T, kTileSide> : row_tile_wgrad_kernel<T, kTileSide / 2>;
    allow_shared_memory(kernel, cuda_context().shared_memory_per_block);
    // compute-sanitizer takes the three overlapping tiles of x for separate ones, and so sees reads beyond the last.
    const size_t shared_bytes =
        std::min(row_tiles.shared_bytes() + 2 * 16 * kRowBytes, cuda_context().shared_memory_per_block);
    launch(kernel, {dim3(across, down, count), kFilter * kGroupThreads + kWarpSize, shared_bytes},
           rows_of_images(task.x, row_tiles.pitch, row_tiles.rows + 2, row_tiles.side),
           rows_of_images(task.dy, row_tiles.pitch, row_tiles.rows, kTileSide), row_tiles, slices.data<float>());
  });
  sum_rows(Cuda{}, slices, result.values);
  return result;
}

}  // namespace

ConvCandidates row_tile_wgrad_candidates(Cuda, const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const auto fits = [](const ConvAxis& axis) {
    return axis.filter == kFilter && axis.padding == 1 && axis.stride == 1 && axis.dilation == 1;
  };
  constexpr int kLongestTile = 256;
  if (!has_warpgroups() || task.pass != ConvPass::kWeightGradient || !is_half(task.dtype) || groups != 1 ||
      !fits(rows) || !fits(columns) || (in | out) % kPackSize != 0 || std::max(in, out) > 1024 ||
      columns.length >= kLongestTile || batch * rows.length >= 1 << 24)
    return {};
  // Most of each GEMM would be of zeros, and the halo tiles' kernel is made for those.
  if (out <= kTileSide / 2) return {};
  const RowTiles row_tiles = row_tiles_for(task.geometry);
  if (row_tiles.rows == 0) return {};
  return {{"Mezzo row tiles", [row_tiles](const ConvTask& of) { return sum_row_tiles(of, row_tiles); }}};
}

}  // namespace mezzo
