// A convolutional autoencoder at 128 pixels, with biases and no norms.

#include "mezzo/tools/benchmarks/networks/workloads.h"

namespace mezzo::benchmark {
namespace {

Sequential leaky_conv(int64_t in, int64_t out, int64_t stride = 1) {
  return Sequential(Conv2d(in, out, 3, {.stride = stride, .padding = 1}),
                    Lambda([](const Tensor& x) { return leaky_relu(x, 0.2F); }));
}

}  // namespace

Workload autoencoder(const Setting& setting) {
  const auto net = std::make_shared<Sequential>(leaky_conv(3, 32));
  for (const int64_t w : {32, 64, 128}) net->append(Sequential(leaky_conv(w, 2 * w, 2), leaky_conv(2 * w, 2 * w)));
  for (const int64_t w : {128, 64, 32})
    net->append(Sequential(leaky_conv(2 * w, w), Lambda(upsampled), leaky_conv(w, w)));
  net->append(Sequential(Conv2d(32, 3, 3, {.padding = 1}), Lambda(tanh)));
  const Shape images = {setting.batch, 128, 128, 3};
  return {net, setting.noise(images), setting.noise(images)};
}

}  // namespace mezzo::benchmark
