#include "mezzo/framework/kernels/map.h"
#include "mezzo/framework/tensor/elements.cuh"

namespace mezzo {
namespace {

struct Operand {
  Operand(const Tensor& tensor, float otherwise)
      : elements(tensor), period(tensor.defined() ? tensor.numel() : kPackSize), constant(otherwise) {}

  template <int N>
  __device__ Floats<N> load(int64_t offset) const {
    if (elements && period > 1) return elements.load<N>(offset < period ? offset : offset % period);
    const float value = elements ? elements.get(0) : constant;
    Floats<N> values;
    for (int i = 0; i < N; ++i) values[i] = value;
    return values;
  }
  bool is_packed() const { return period == 1 || period % kPackSize == 0; }

  DeviceElements elements;
  int64_t period;
  float constant;
};

// A common op gets code of its own. Otherwise each element jumps through that of all ops, and a small tensor spends
// most of its time fetching instructions.
template <Op... kCommon, int N>
__device__ __forceinline__ void apply_to_pack(MapRule rule, const Floats<N>& a, const Floats<N>& b, Floats<N>& third) {
  const auto apply = [&](Op op, MapResult result) {
#pragma unroll
    for (int i = 0; i < N; ++i) third[i] = MapRule{op, result, rule.b, rule.c}.at(a[i], b[i], third[i]);
    return true;
  };
  const auto apply_if = [&](MapResult result) {
    return N > 1 && rule.result == result && ((rule.op == kCommon && apply(kCommon, result)) || ...);
  };
  if (!apply_if(MapResult::kValue) && !apply_if(MapResult::kGradientOfA)) apply(rule.op, rule.result);
}

template <int N>
__global__ void map_kernel(MapRule rule, Operand first, Operand second, Operand third, DeviceElements out,
                           int64_t count, const uint64_t* key, DropRule drop, MapWatch watch, OverflowFlag flag) {
  await_inputs();
  for_each_index(count / N, [&](int64_t pack) {
    const Floats<N> a = first.load<N>(pack * N);
    Floats<N> b = second.load<N>(pack * N);
    if (key != nullptr) drop.factors(*key, pack * N, b.at);
    Floats<N> values = third.load<N>(pack * N);
    using enum Op;
    apply_to_pack<kAdd, kSubtract, kMultiply, kScale, kDivide, kRelu, kGelu, kSilu, kSigmoid, kTanh, kHardSigmoid>(
        rule, a, b, values);
    out.store(pack * N, values);
    if (flag.cell == nullptr) return;
    values = out.rounded(values);
    if (are_finite(values) && (!watch.checks_a || are_finite(a)) && (!watch.checks_b || are_finite(b))) return;
#pragma unroll
    for (int i = 0; i < N; ++i) flag.raise_if(watch.sees(a[i], b[i], values[i]));
  });
}

}  // namespace

void map_elements(Cuda, const Map& map) {
  const Operand a(map.a, 0);
  const Operand b(map.b, map.rule.b);
  const Operand third(map.third, map.rule.c);
  const int64_t count = map.out.numel();
  const bool packed = count % kPackSize == 0 && a.is_packed() && b.is_packed() && third.is_packed();
  launch(packed ? map_kernel<kPackSize> : map_kernel<1>, packed ? grid_for_packs(count) : grid_for(count), map.rule, a,
         b, third, DeviceElements(map.out), count, data_or_null<uint64_t>(map.key), map.drop,
         map.watch.value_or(MapWatch()), map.watch ? overflow_flag(map.out.device()) : OverflowFlag());
}

}  // namespace mezzo
