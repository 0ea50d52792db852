// Swin-T.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

Tensor roll(Tensor x, int64_t by) {
  for (const int axis : {1, 2}) x = concatenate({slice(x, axis, by, x.size(axis)), slice(x, axis, 0, by)}, axis);
  return x;
}

struct SwinBlock : Module {
  SwinBlock(int64_t width, int64_t side, bool shifts, Device device) : w(width), shifted(shifts && side > 7) {
    std::vector<int32_t> offsets;
    offsets.reserve(49L * 49);
    for (int i = 0; i < 49 * 49; ++i) offsets.push_back((i / 49 / 7 - i % 49 / 7 + 6) * 13 + i / 49 % 7 - i % 7 + 6);
    places = Tensor::from_labels(offsets, device);
    const int64_t across = side / 7;
    const auto region = [&](int64_t window, int64_t at) {
      return 2 * (window / across == across - 1 && at / 7 >= 4) + (window % across == across - 1 && at % 7 >= 4);
    };
    std::vector<float> apart;
    apart.reserve(across * across * 2401);
    for (int64_t i = 0; i < across * across * 2401; ++i)
      apart.push_back(region(i / 2401, i / 49 % 49) == region(i / 2401, i % 49) ? 0 : -100);
    seams = Tensor::from_values(apart, {across * across, 1, 49, 49}, DType::kFloat16, device);
  }
  Tensor forward(const Tensor& x) override {
    const int64_t n = x.size(0), side = x.size(1), across = side / 7, heads = w / 32;
    Tensor mask = reshape(transpose(embedding(places, table), 0, 1), {1, heads, 49, 49});
    if (shifted) mask = reshape(expand(mask + seams, {n, across * across, heads, 49, 49}), {-1, heads, 49, 49});
    Tensor h = shifted ? roll(norm(x), 3) : norm(x);
    h = attend(reshape(transpose(reshape(h, {n, across, 7, across, 7, w}), 2, 3), {-1, 49, w}), {.mask = mask});
    h = reshape(transpose(reshape(h, {n, across, across, 7, 7, w}), 2, 3), {n, side, side, w});
    const Tensor mixed = x + (shifted ? roll(h, side - 3) : h);
    return mixed + mlp(mixed);
  }
  int64_t w;
  bool shifted;
  Tensor places, seams, table = add_parameter("table", random_normal({169, w / 32}, 0.02F));
  Module& norm = add("norm", LayerNorm(w));
  MultiheadAttention& attend = add("attend", MultiheadAttention(w, w / 32));
  Module& mlp = add("mlp", Sequential(LayerNorm(w), Linear(w, 4 * w), Lambda(gelu), Linear(4 * w, w)));
};

Sequential swin_tiny(Device device) {
  Sequential net(Conv2d(3, 96, 4, {.stride = 4}), LayerNorm(96));
  const auto merge = [](const Tensor& x) {
    const int64_t n = x.size(0), half = x.size(1) / 2;
    return reshape(permute(reshape(x, {n, half, 2, half, 2, -1}), {0, 1, 3, 4, 2, 5}), {n, half, half, -1});
  };
  int64_t w = 96, side = 56;
  for (const int depth : {2, 2, 6, 2}) {
    for (int i = 0; i < depth; ++i) net.append(SwinBlock(w, side, i % 2, device));
    if (w < 768)
      net.append(Sequential(Lambda(merge), LayerNorm(4 * w), Linear(4 * w, 2 * w, {.bias = false}))), w *= 2, side /= 2;
  }
  net.append(Sequential(LayerNorm(768), Lambda(global_avg_pool), Linear(768, 1000)));
  return net;
}

}  // namespace

Workload swin(const Setting& setting) { return setting.classifier(swin_tiny(setting.device)); }

}  // namespace mezzo::benchmark
