#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/ops/embedding/kernels.h"

namespace mezzo {
namespace {

struct Lookup {
  Lookup(const Tensor& of_ids, const Tensor& table)
      : ids(of_ids.data<int32_t>()), count(of_ids.numel()), rows(table.size(0)), width(table.size(1)) {}

  // Where element i of the result lies in the table; -1 for an id that is no row.
  __device__ int64_t source_of(int64_t i) const {
    const int32_t id = ids[i / width];
    return id >= 0 && id < rows ? id * width + i % width : -1;
  }

  const int32_t* ids;
  int64_t count;
  int64_t rows;
  int64_t width;
};

template <int N>
__global__ void look_up_kernel(Lookup lookup, DeviceElements table, DeviceElements out) {
  await_inputs();
  for_each_index(lookup.count * lookup.width / N, [&](int64_t pack) {
    const int64_t source = lookup.source_of(pack * N);
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = NAN;
    out.store(pack * N, source < 0 ? values : table.load<N>(source));
  });
}

// Whichever id comes first takes the row, which changes no sum.
__global__ void place_rows_kernel(const int32_t* ids, int64_t count, int32_t* places, int64_t rows, int32_t* new_ids) {
  await_inputs();
  for_each_index(count, [&](int64_t i) {
    const int32_t id = ids[i];
    const auto own = static_cast<int32_t>(i);
    if (id < 0 || id >= rows) return void(new_ids[i] = -1);
    const int32_t earlier = atomicCAS(places + id, -1, own);
    new_ids[i] = earlier < 0 ? own : earlier;
  });
}

__global__ void add_atomically_kernel(Lookup lookup, DeviceElements dy, float* totals) {
  await_inputs();
  for_each_index(lookup.count * lookup.width, [&](int64_t i) {
    if (const int64_t source = lookup.source_of(i); source >= 0) atomicAdd(totals + source, dy.get(i));
  });
}

// A warp for each row of the table looks through all the ids: slower, but in a fixed order.
__global__ void add_in_order_kernel(Lookup lookup, DeviceElements dy, float* totals) {
  await_inputs();
  const int lane = threadIdx.x % kWarpSize;
  for_each_index(lookup.rows * kWarpSize, [&](int64_t thread) {
    const int64_t row = thread / kWarpSize;
    for (int64_t first = 0; first < lookup.count; first += kWarpSize) {
      unsigned found = __ballot_sync(kFullWarp, first + lane < lookup.count && lookup.ids[first + lane] == row);
      for (; found != 0; found &= found - 1) {
        const int64_t place = first + __ffs(found) - 1;
        for (int64_t column = lane; column < lookup.width; column += kWarpSize)
          totals[row * lookup.width + column] += dy.get(place * lookup.width + column);
      }
    }
  });
}

}  // namespace

void look_up(Cuda, const Tensor& ids, const Tensor& table, const Tensor& out) {
  const bool packed = table.size(1) % kPackSize == 0;
  launch(packed ? look_up_kernel<kPackSize> : look_up_kernel<1>,
         packed ? grid_for_packs(out.numel()) : grid_for(out.numel()), Lookup(ids, table), DeviceElements(table),
         DeviceElements(out));
}

void place_rows(Cuda cuda, const Tensor& ids, const Tensor& places, const Tensor& new_ids) {
  fill(cuda, places, -1);
  launch(place_rows_kernel, grid_for(ids.numel()), ids.data<int32_t>(), ids.numel(), places.data<int32_t>(),
         places.numel(), new_ids.data<int32_t>());
}

void add_by_id(Cuda, const Tensor& ids, const Tensor& dy, const Tensor& totals) {
  const bool in_order = execution().deterministic;
  launch(in_order ? add_in_order_kernel : add_atomically_kernel,
         grid_for(in_order ? totals.size(0) * kWarpSize : dy.numel()), Lookup(ids, totals), DeviceElements(dy),
         totals.data<float>());
}

}  // namespace mezzo
