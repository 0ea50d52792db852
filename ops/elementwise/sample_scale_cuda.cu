#include "mezzo/ops/elementwise/sample_scale.cuh"

namespace mezzo {
namespace {

struct AsStored {
  struct Reader {
    __device__ Reader(AsStored, const SampleWalk&) {}
    template <class T>
    __device__ __forceinline__ Eight operator()(const Pack<T, kPackSize>& x) const {
      return widen(x);
    }
  };
};

}  // namespace

void scale_samples(Cuda, const SampleScaling& scaling, const Tensor& out) {
  with_float_type(out.dtype(), [&]<class T>(T) { launch_scaling<T>(scaling.x, AsStored(), scaling, out); });
}

void sum_samples(Cuda, const Tensor& x, const Tensor& other, float factor, const Tensor& out) {
  with_float_type(x.dtype(), [&]<class T>(T) { launch_sums<T>(x, AsStored(), other, factor, out); });
}

}  // namespace mezzo
