// Attention of up to 64 queries over up to 64 keys, as in windows, with mma.sync. It is bound by memory. A block stays
// with one head and one bias, and goes through samples with the next one's loads in flight. So the bias and its
// gradient stay in registers, and backward needs neither the output nor statistics.

#include "mezzo/ops/attention/scores.cuh"
#include "mezzo/ops/matmul/mma.cuh"

namespace mezzo {
namespace {

constexpr int kShortLength = 64;
constexpr int kShortThreads = 4 * kWarpSize;

struct HeadTensor {
  HeadTensor() = default;
  HeadTensor(const Tensor& base, const Layout& layout)
      : data(base.data<uint16_t>() + layout.offset), strides{layout.strides[0], layout.strides[1], layout.strides[2]} {}
  __device__ uint16_t* rows_of(int sample, int head) const { return data + sample * strides[0] + head * strides[1]; }

  uint16_t* data = nullptr;
  int64_t strides[3] = {};
};

struct ShortProblem : ScoreRule {
  // Blocks go by head, then by place in the bias's period, then by part.
  __device__ int head() const { return blockIdx.x % heads; }
  __device__ int first_sample() const { return blockIdx.x / heads; }
  __device__ int sample_step() const { return gridDim.x / heads; }

  HeadTensor inputs[4];  // queries, keys, values and dy
  HeadTensor out;
  HeadTensor gradients[3];
  ColumnSums column_sums;
  float* of_bias;
};

// 64 rows in shared memory, padded by a pack so that ldmatrix meets no bank twice.
template <int kColumns>
struct SharedTile {
  static constexpr int kPacks = kColumns / kPackSize;

  // 16 rows by 16 columns.
  template <bool kTransposed>
  __device__ __forceinline__ uint4 square(int row, int column) const {
    const int lane = threadIdx.x % kWarpSize;
    return load_squares<kTransposed>(&at[row + lane % 16][column / kPackSize + lane / 16]);
  }

  // Each thread keeps to one pack of columns. What the tensor lacks is zero.
  __device__ __forceinline__ void start_load(const uint16_t* from, int64_t stride, int rows, int width) {
    const int pack = threadIdx.x % kPacks;
#pragma unroll
    for (int k = 0; k < kShortLength * kPacks / kShortThreads; ++k) {
      const int row = threadIdx.x / kPacks + k * (kShortThreads / kPacks);
      const bool is_present = row < rows && pack * kPackSize < width;
      copy_piece(shared_address(&at[row][pack]), is_present ? from + row * stride + pack * kPackSize : from,
                 is_present);
    }
  }

  // This warp's rows.
  __device__ __forceinline__ void put(const uint4 (&squares)[kColumns / 16]) {
    const auto word = [&](int row, int pack) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(&at[row][pack])[lane_column()];
    };
#pragma unroll
    for (int i = 0; i < kColumns / 16; ++i) {
      word(row_of_score(0), 2 * i) = squares[i].x, word(row_of_score(2), 2 * i) = squares[i].y;
      word(row_of_score(0), 2 * i + 1) = squares[i].z, word(row_of_score(2), 2 * i + 1) = squares[i].w;
    }
  }

  // Through this warp's rows, which no other warp may still read. It adds the thread's packs to `sums`.
  template <class T>
  __device__ __forceinline__ void store(const Scores<kColumns>& values, uint16_t* to, int64_t stride, int rows,
                                        int width, Floats<kPackSize>& sums) {
    uint4 rounded[kColumns / 16];
    round_scores<T>(values, rounded);
    __syncwarp();
    put(rounded);
    __syncwarp();
    const int pack = threadIdx.x % kPacks;
#pragma unroll
    for (int k = 0; k < 16 * kPacks / kWarpSize; ++k) {
      const int row = threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / kPacks + k * (kWarpSize / kPacks);
      if (row >= rows || pack * kPackSize >= width) continue;
      const Pack<T, kPackSize> own = load_pack<kPackSize>(reinterpret_cast<const T*>(&at[row][pack]));
      store_pack(reinterpret_cast<T*>(to + row * stride + pack * kPackSize), own);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += static_cast<float>(own[i]);
    }
  }

  uint4 at[kShortLength][kPacks + 1];
};

template <int N>
__device__ __forceinline__ float (&fragment(float (&sums)[N], int which))[4] {
  return reinterpret_cast<float (&)[4]>(sums[4 * which]);
}

// Of this warp's rows of one tile with each row of another.
template <class T, int kWidth>
__device__ __forceinline__ void add_dots(Scores<kShortLength>& sums, const SharedTile<kWidth>& rows,
                                         const SharedTile<kWidth>& columns) {
#pragma unroll
  for (int k = 0; k < kWidth; k += 16) {
    const uint4 a = rows.template square<false>(threadIdx.x / kWarpSize * 16, k);
#pragma unroll
    for (int n = 0; n < kShortLength / 16; ++n) {
      const uint4 b = columns.template square<false>(16 * n, k);
      multiply_add<T>(fragment(sums, 2 * n), a, {b.x, b.z});
      multiply_add<T>(fragment(sums, 2 * n + 1), a, {b.y, b.w});
    }
  }
}

// Of a tile's rows; weights(k) gives those for 16 of them.
template <class T, int kWidth, class Weights>
__device__ __forceinline__ void add_weighted_rows(Scores<kWidth>& sums, const SharedTile<kWidth>& tile,
                                                  Weights weights) {
#pragma unroll
  for (int k = 0; k < kShortLength / 16; ++k) {
    const uint4 a = weights(k);
#pragma unroll
    for (int n = 0; n < kWidth / 16; ++n) {
      const uint4 b = tile.template square<true>(16 * k, 16 * n);
      multiply_add<T>(fragment(sums, 2 * n), a, {b.x, b.y});
      multiply_add<T>(fragment(sums, 2 * n + 1), a, {b.z, b.w});
    }
  }
}

// A thread's share of the bias, with -inf for all that is hidden or beyond the edges.
template <class T>
struct HeldBias {
  __device__ explicit HeldBias(const ShortProblem& problem) {
    const T* biases = problem.biases_of<T>(problem.first_sample(), problem.head());
#pragma unroll
    for (int pair = 0; pair < kShortLength / 4; ++pair) {
      Floats<2> two;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int query = row_of_score(2 * pair);
        const int key = column_of_score(2 * pair + i);
        two[i] = query >= problem.queries || problem.hides(query, key) ? -INFINITY
                 : problem.bias != nullptr ? static_cast<float>(biases[query * problem.bias_strides[2] + key])
                                           : 0;
      }
      const Pack<T, 2> rounded = narrow<T>(two);
      pairs[pair] = reinterpret_cast<const uint32_t&>(rounded);
      // Or the compiler keeps them as floats, in twice the registers.
      asm volatile("" : "+r"(pairs[pair]));
    }
  }

  // Turns dot products into weights whose largest is 1, and gives what each of the two rows is to be multiplied by.
  __device__ __forceinline__ void exponentiate(Scores<kShortLength>& scores, float scale, float (&factors)[2]) {
    // It starts finite, so that a row which is all hidden gives weights of 0.
    float largest[2] = {-FLT_MAX, -FLT_MAX};
#pragma unroll
    for (int i = 0; i < kShortLength / 2; ++i) {
      if (i % 2 == 0) asm volatile("" : "+r"(pairs[i / 2]));
      scores[i] = fmaf(scores[i], scale, static_cast<float>(reinterpret_cast<const Pack<T, 2>&>(pairs[i / 2])[i % 2]));
      largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
    }
    for (float& own : largest) own = largest_across_row(own);
    factors[0] = factors[1] = 0;
#pragma unroll
    for (int i = 0; i < kShortLength / 2; ++i)
      factors[i / 2 % 2] += scores[i] = quick_exp2((scores[i] - largest[i / 2 % 2]) * kLog2E);
    for (float& factor : factors) {
      factor = across_row(factor, Plus());
      factor = factor == 0 ? 0 : quick_inverse(factor);
    }
  }

  uint32_t pairs[kShortLength / 4];
};

// Calls work(sample, tiles) for each of the block's samples.
template <int kWidth, int kInputs, class Work>
__device__ __forceinline__ void for_each_sample(const ShortProblem& problem, SharedTile<kWidth> (&stages)[2][kInputs],
                                                Work work) {
  const auto start_loads = [&](int sample, int stage) {
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      const bool is_by_key = i == 1 || i == 2;
      const HeadTensor& input = problem.inputs[i];
      stages[stage][i].start_load(input.rows_of(sample, is_by_key ? problem.head() / problem.group : problem.head()),
                                  input.strides[2], is_by_key ? problem.keys : problem.queries, problem.width);
    }
  };
  start_loads(problem.first_sample(), 0);
  for (int sample = problem.first_sample(), stage = 0; sample < problem.batch;
       sample += problem.sample_step(), stage ^= 1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
    if (sample + problem.sample_step() < problem.batch) start_loads(sample + problem.sample_step(), stage ^ 1);
    work(sample, stages[stage]);
  }
}

template <int kWidth>
struct ShortForwardTiles {
  SharedTile<kWidth> stages[2][3];
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kShortThreads, 4) short_kernel(const __grid_constant__ ShortProblem problem) {
  extern __shared__ uint4 short_tiles[];
  await_inputs();
  HeldBias<T> bias(problem);
  for_each_sample(problem, reinterpret_cast<ShortForwardTiles<kWidth>*>(short_tiles)->stages,
                  [&](int sample, auto& tiles) {
                    Scores<kShortLength> weights = {};
                    add_dots<T>(weights, tiles[0], tiles[1]);
                    float factors[2];
                    bias.exponentiate(weights, problem.scale, factors);
                    if (problem.draw_key != nullptr) {
                      const WeightDrop drop = problem.drop_of(sample, problem.head());
#pragma unroll
                      for (int i = 0; i < kShortLength / 2; ++i) weights[i] *= drop_by_query(drop, 0, 0, i);
                    }
                    uint4 rounded[kShortLength / 16];
                    round_scores<T>(weights, rounded);
                    Scores<kWidth> out = {};
                    add_weighted_rows<T>(out, tiles[2], [&](int k) { return rounded[k]; });
#pragma unroll
                    for (int i = 0; i < kWidth / 2; ++i) out[i] *= factors[i / 2 % 2];
                    Floats<kPackSize> unused{};
                    tiles[0].template store<T>(out, problem.out.rows_of(sample, problem.head()), problem.out.strides[2],
                                               problem.queries, problem.width, unused);
                  });
}

template <int kWidth>
struct ShortBackwardTiles {
  SharedTile<kWidth> stages[2][4];
  SharedTile<kShortLength> weights;
  SharedTile<kShortLength> of_products;
};

// Each warp takes 16 queries, and then, through shared memory, 16 keys.
template <class T, int kWidth>
__global__ void __launch_bounds__(kShortThreads, kWidth == 32 ? 3 : 2)
    short_gradient_kernel(const __grid_constant__ ShortProblem problem) {
  extern __shared__ uint4 short_tiles[];
  auto& shared = *reinterpret_cast<ShortBackwardTiles<kWidth>*>(short_tiles);
  await_inputs();
  HeldBias<T> bias(problem);
  Scores<kShortLength> of_bias = {};
  Floats<kPackSize> column_sums[3] = {};
  for_each_sample(problem, shared.stages, [&](int sample, auto& tiles) {
    Scores<kShortLength> weights = {};
    Scores<kShortLength> gradients = {};
    float factors[2];
    add_dots<T>(weights, tiles[0], tiles[1]);
    bias.exponentiate(weights, problem.scale, factors);
    add_dots<T>(gradients, tiles[3], tiles[2]);
    const WeightDrop drop = problem.drop_of(sample, problem.head());
    const auto thin = [&](Scores<kShortLength>& scores) {
      if (problem.draw_key == nullptr) return;
#pragma unroll
      for (int i = 0; i < kShortLength / 2; ++i) scores[i] *= drop_by_query(drop, 0, 0, i);
    };
    thin(gradients);
    float means[2] = {};
#pragma unroll
    for (int i = 0; i < kShortLength / 2; ++i) means[i / 2 % 2] += (weights[i] *= factors[i / 2 % 2]) * gradients[i];
    for (float& mean : means) mean = across_row(mean, Plus());
#pragma unroll
    for (int i = 0; i < kShortLength / 2; ++i) {
      of_bias[i] += gradients[i] = weights[i] * (gradients[i] - means[i / 2 % 2]);
      gradients[i] *= problem.scale;
    }
    thin(weights);
    uint4 rounded[kShortLength / 16];
    round_scores<T>(weights, rounded);
    shared.weights.put(rounded);
    round_scores<T>(gradients, rounded);
    shared.of_products.put(rounded);
    Scores<kWidth> dq = {};
    add_weighted_rows<T>(dq, tiles[1], [&](int k) { return rounded[k]; });
    __syncthreads();

    // The tile of keys is free now.
    const auto store = [&](int which, const Scores<kWidth>& values) {
      const HeadTensor& to = problem.gradients[which];
      tiles[1].template store<T>(values, to.rows_of(sample, problem.head()), to.strides[2],
                                 which == 0 ? problem.queries : problem.keys, problem.width, column_sums[which]);
    };
    store(0, dq);
#pragma unroll
    for (int which = 1; which < 3; ++which) {
      Scores<kWidth> sums = {};
      add_weighted_rows<T>(sums, tiles[which == 1 ? 0 : 3], [&](int k) {
        const uint4 a = (which == 1 ? shared.of_products : shared.weights)
                            .template square<true>(16 * k, threadIdx.x / kWarpSize * 16);
        return uint4{a.x, a.z, a.y, a.w};
      });
      store(which, sums);
    }
  });
  if (problem.of_bias != nullptr)
    store_bias_gradient(problem, of_bias, 0, 0, problem.of_bias + int64_t{blockIdx.x} * problem.queries * problem.keys);

  constexpr int kPacks = kWidth / kPackSize;
  auto* of_thread = reinterpret_cast<Floats<kPackSize>(*)[kShortThreads]>(short_tiles);
  __syncthreads();
#pragma unroll
  for (int which = 0; which < 3; ++which) of_thread[which][threadIdx.x] = column_sums[which];
  __syncthreads();
  if (const int column = threadIdx.x; column < problem.width) {
    for (int which = 0; which < 3; ++which) {
      float total = 0;
      for (int thread = column / kPackSize; thread < kShortThreads; thread += kPacks)
        total += of_thread[which][thread][column % kPackSize];
      if (float* sums = problem.column_sums.of[which])
        sums[problem.first_sample() * problem.column_sums.pitch + problem.head() * problem.width + column] = total;
    }
  }
}

class ShortAttention final : public FusedAttention {
  Sums run(const FusedTask& task, const Result& result, const Tensor& dy,
           const std::array<Tensor, 3>& gradients) const override {
    ShortProblem problem{ScoreRule(task)};
    for (int i = 0; i < 3; ++i) problem.inputs[i] = {task.inputs[i].base, task.inputs[i].layout};
    Sums sums;
    const auto launch_over_samples = [&](auto* kernel, size_t bytes) {
      allow_shared_memory(kernel, bytes);
      const int blocks_per_sm = blocks_per_sm_of(kernel, kShortThreads, bytes);
      const int64_t period = problem.period;
      const int64_t parts =
          parts_of_samples(task.batch() / period, period * task.heads(), blocks_per_sm * cuda_context().sm_count);
      if (dy.defined()) problem.column_sums = {task, parts * period, sums};
      if (dy.defined() && task.bias_is_learned)
        sums.of_bias =
            Tensor::empty({parts, period, task.heads(), task.queries(), task.keys()}, DType::kFloat32, dy.device());
      problem.of_bias = data_or_null<float>(sums.of_bias);
      launch(kernel, {static_cast<unsigned>(parts * period * task.heads()), kShortThreads, bytes}, problem);
    };
    const auto run_as = [&]<class T, int kWidth>(T, Int<kWidth>) {
      if (!dy.defined()) {
        problem.out = {result.output, task.of_output};
        return launch_over_samples(short_kernel<T, kWidth>, sizeof(ShortForwardTiles<kWidth>));
      }
      problem.inputs[3] = {dy, task.of_output};
      for (int i = 0; i < 3; ++i) problem.gradients[i] = {gradients[i], task.of_gradients[i].layout};
      launch_over_samples(short_gradient_kernel<T, kWidth>, sizeof(ShortBackwardTiles<kWidth>));
    };
    with_half_type(result.output.dtype(),
                   [&](auto type) { task.width() <= 32 ? run_as(type, Int<32>{}) : run_as(type, Int<64>{}); });
    return sums;
  }
  std::string_view name() const override { return "Mezzo's attention for short rows"; }
};

}  // namespace

std::shared_ptr<const FusedAttention> short_attention(Cuda, const FusedTask& task) {
  const bool fits =
      std::max({task.queries(), task.keys(), task.width()}) <= kShortLength && task.batch() * task.heads() < 1 << 30;
  return has_mma() && fits ? std::make_shared<ShortAttention>() : nullptr;
}

}  // namespace mezzo
