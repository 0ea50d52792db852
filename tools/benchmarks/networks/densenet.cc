// DenseNet-121.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

Sequential dense_part(int64_t in, int64_t out, int64_t filter) {
  return Sequential(BatchNorm(in), Lambda(relu), Conv2d(in, out, filter, {.padding = filter / 2, .bias = false}));
}

struct DenseLayer : Module {
  explicit DenseLayer(int64_t in) : body(add("body", Sequential(dense_part(in, 128, 1), dense_part(128, 32, 3)))) {}
  Tensor forward(const Tensor& x) override { return concatenate({x, body(x)}, 3); }
  Module& body;
};

Sequential densenet121() {
  Sequential net(Conv2d(3, 64, 7, {.stride = 2, .padding = 3, .bias = false}), BatchNorm(64), Lambda(relu),
                 Lambda([](const Tensor& x) { return max_pool2d(x, {3, 2, 1}); }));
  int64_t w = 64;
  for (const int depth : {6, 12, 24, 16}) {
    for (int i = 0; i < depth; ++i, w += 32) net.append(DenseLayer(w));
    if (depth != 16)
      net.append(Sequential(dense_part(w, w / 2, 1), Lambda([](const Tensor& x) { return avg_pool2d(x); }))), w /= 2;
  }
  net.append(Sequential(BatchNorm(w), Lambda(relu), Lambda(global_avg_pool), Linear(w, 1000)));
  return net;
}

}  // namespace

Workload densenet(const Setting& setting) { return setting.classifier(densenet121()); }

}  // namespace mezzo::benchmark
