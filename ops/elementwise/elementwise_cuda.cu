#include "mezzo/framework/tensor/elements.cuh"
#include "mezzo/ops/elementwise/kernels.h"

namespace mezzo {
namespace {

struct Operand {
  Operand(const Tensor& tensor, float otherwise)
      : elements(tensor), period(tensor.defined() ? tensor.numel() : kPackSize), constant(otherwise) {}

  template <int N>
  __device__ Floats<N> load(int64_t offset) const {
    if (elements) return elements.load<N>(offset < period ? offset : offset % period);
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = constant;
    return values;
  }

  DeviceElements elements;
  int64_t period;
  float constant;
};

template <int N>
__global__ void map_kernel(Op op, MapResult result, Operand first, Operand second, Operand gradient, DeviceElements out,
                           int64_t count) {
  await_inputs();
  for_each_index(count / N, [&](int64_t pack) {
    Floats<N> a = first.load<N>(pack * N);
    const Floats<N> b = second.load<N>(pack * N);
    const Floats<N> dy = gradient.load<N>(pack * N);
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = map_element(op, result, a[i], b[i], dy[i]);
    out.store(pack * N, a);
  });
}

}  // namespace

void map_elements(Cuda, const Map& map) {
  const Operand a(map.a, 0);
  const Operand b(map.b, map.constant);
  const int64_t count = map.out.numel();
  const bool packed = count % kPackSize == 0 && a.period % kPackSize == 0 && b.period % kPackSize == 0;
  launch(packed ? map_kernel<kPackSize> : map_kernel<1>, packed ? grid_for_packs(count) : grid_for(count), map.op,
         map.result, a, b, Operand(map.dy, 0), DeviceElements(map.out), count);
}

}  // namespace mezzo
