#pragma once

#include "mezzo/models/llama.h"

namespace mezzo {

// For some positions in a row. It turns element i of each head with element i + width / 2.
struct Rotation {
  // Of [batch, length, heads, width]. It computes in FP32, and rounds once.
  Tensor operator()(const Tensor& x) const;

  Tensor cosines;
  Tensor sines;  // negated in the first half
};

class RotaryTables {
 public:
  RotaryTables(const RotaryOptions& options, int64_t width);

  Rotation at(int64_t first, int64_t length, Device device);

 private:
  std::vector<float> frequencies_;
  float gain_;
  // By device and length. None is ever replaced, because a captured step may read it.
  std::map<std::pair<std::string, int64_t>, Rotation> tables_;
};

}  // namespace mezzo
