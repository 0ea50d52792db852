// What the generative examples share: real images from -1 to 1, and two views of what a model makes.

#pragma once

#include <mezzo/mezzo.h>

#include <algorithm>
#include <fstream>

inline mezzo::Loader real_images(mezzo::Device device, int64_t batch_size) {
  return {mezzo::sample_dataset().train, device, {.batch_size = batch_size, .statistics = {{127.5F}, {127.5F}}}};
}

// How far the mean and the deviation of each pixel are from those of real images. One grey picture scores about 1.
inline float distance_from_real(const mezzo::Tensor& images) {
  using namespace mezzo;
  const auto moments = [](const Tensor& given) {
    const Tensor rows = given.to(DType::kFloat32);
    const Tensor centre = mean_along(rows, 0);
    return concatenate({centre, sqrt(mean_along(pow(rows - centre, 2), 0))}, 0);
  };
  const Tensor real = moments(real_images(images.device(), 1024).next().images);
  return sqrt(mse_loss(moments(images), real) / mean(real * real)).item();
}

// The first 64, as a PGM file.
inline void write_picture(const mezzo::Tensor& images, const std::string& file) {
  using namespace mezzo;
  const Tensor grid = transpose(reshape(slice(images, 0, 0, 64), {8, 8, 28, 28}), 1, 2);
  std::ofstream out(file, std::ios::binary);
  out << "P5 224 224 255\n";
  for (const float value : grid.values())
    out.put(static_cast<char>(std::lround(std::clamp(value, -1.0F, 1.0F) * 127.5F + 127.5F)));
  if (!out.flush()) throw InvalidInput("cannot write " + file);
}
