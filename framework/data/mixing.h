#pragma once

#include <cmath>

#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// Numbers in a row from one key, the same on every device.
struct KeyedDraws {
  // Within (0, 1).
  MEZZO_PORTABLE double uniform() { return (static_cast<double>(random_bits(key, drawn++) >> 12) + 0.5) * 0x1p-52; }

  // The logarithm of a gamma variate, which a small shape would flush to 0. The method is Marsaglia and Tsang's.
  MEZZO_PORTABLE double log_of_gamma(double shape) {
    const double centre = shape + 2.0 / 3;
    for (;;) {
      const double radius = sqrt(-2 * log(uniform()));
      const double normal = radius * cos(6.283185307179586 * uniform());
      const double root = 1 + normal / sqrt(9 * centre);
      const double cube = root * root * root;
      if (cube > 0 && log(uniform()) < normal * normal / 2 + centre * (1 - cube + log(cube)))
        return log(centre * cube) + log(uniform()) / shape;
    }
  }

  MEZZO_PORTABLE double beta(double shape) {
    const double first = log_of_gamma(shape);
    return 1 / (1 + exp(log_of_gamma(shape) - first));
  }

  uint64_t key;
  uint64_t drawn = 0;
};

// How each image of a batch is mixed with the one at the mirrored place.
struct Blend {
  MEZZO_PORTABLE float own_share_at(int64_t row, int64_t column) const {
    return !is_cut ? own_share : row >= top && row < bottom && column >= left && column < right ? 0 : 1;
  }

  float own_share = 1;
  bool is_cut = false;
  int top = 0;
  int bottom = 0;
  int left = 0;
  int right = 0;
};

// Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019), by their alphas. With both, each gets half the batches.
MEZZO_PORTABLE Blend draw_blend(float mixup, float cutmix, uint64_t key, int height, int width) {
  if (mixup == 0 && cutmix == 0) return {};
  KeyedDraws draws{key};
  if (cutmix == 0 || (mixup > 0 && draws.uniform() < 0.5)) return {static_cast<float>(draws.beta(mixup))};
  const double half_side = sqrt(draws.beta(cutmix)) / 2;
  const double y = draws.uniform();
  const double x = draws.uniform();
  const auto within = [](double share, int length) {
    return static_cast<int>(rint(fmin(fmax(share, 0.0), 1.0) * length));
  };
  Blend blend{1,
              true,
              within(y - half_side, height),
              within(y + half_side, height),
              within(x - half_side, width),
              within(x + half_side, width)};
  blend.own_share -=
      static_cast<float>((blend.bottom - blend.top) * (blend.right - blend.left)) / static_cast<float>(height * width);
  return blend;
}

}  // namespace mezzo
