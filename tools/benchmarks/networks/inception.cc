// A network of Inception blocks, each of which joins four branches.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

Sequential conv_unit(int64_t in, int64_t out, int64_t filter, int64_t stride = 1) {
  return Sequential(Conv2d(in, out, filter, {.stride = stride, .padding = filter / 2, .bias = false}), BatchNorm(out),
                    Lambda(relu));
}

Lambda max_pool(int64_t stride) {
  return Lambda([stride](const Tensor& x) { return max_pool2d(x, {3, stride, 1}); });
}

struct InceptionBlock : Module {
  InceptionBlock(int64_t inputs, int64_t eighth) : in(inputs), w(eighth) {}
  Tensor forward(const Tensor& x) override { return concatenate({one(x), three(x), five(x), pooled(x)}, 3); }
  int64_t in, w;
  Module& one = add("one", conv_unit(in, 2 * w, 1));
  Module& three = add("three", Sequential(conv_unit(in, 3 * w, 1), conv_unit(3 * w, 4 * w, 3)));
  Module& five = add("five", Sequential(conv_unit(in, w / 2, 1), conv_unit(w / 2, w, 5)));
  Module& pooled = add("pooled", Sequential(max_pool(1), conv_unit(in, w, 1)));
};

}  // namespace

Workload inception(const Setting& setting) {
  Sequential net(conv_unit(3, 64, 7, 2), max_pool(2), conv_unit(64, 192, 3));
  int64_t in = 192;
  for (const int64_t w : {32, 64, 128}) {
    net.append(Sequential(max_pool(2), InceptionBlock(in, w), InceptionBlock(8 * w, w)));
    in = 8 * w;
  }
  net.append(Sequential(Lambda(global_avg_pool), Linear(in, 1000)));
  return setting.classifier(std::move(net));
}

}  // namespace mezzo::benchmark
