#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// A CPU tensor seen as floats. CPU kernels read a chunk, compute in float and write it back, so that they round just
// where a GPU kernel stores. Unlike a Tensor, this may be used from the pool's threads.
class Elements {
 public:
  // How many elements a kernel should take at a time to stay in the first-level cache.
  static constexpr int64_t kChunk = 4096;

  // Of an undefined tensor, this is false.
  explicit Elements(const Tensor& tensor);
  // For round() alone.
  explicit Elements(DType dtype) : dtype_(dtype) {}
  explicit operator bool() const { return data_ != nullptr; }

  void read(int64_t offset, std::span<float> into) const;
  std::vector<float> read(int64_t offset, int64_t count) const;
  // Of elements that lie `step` apart.
  void gather(int64_t offset, int64_t step, std::span<float> into) const;
  void write(int64_t offset, std::span<const float> from) const;
  // Starts to bring those of these that exist into the cache.
  void prefetch(int64_t offset, int64_t count) const;
  // Gives the values that writing and reading back would.
  void round(std::span<float> values) const;

 private:
  void* data_ = nullptr;
  int64_t count_ = 0;
  DType dtype_ = DType::kFloat32;
};

bool are_finite(std::span<const float> values);

}  // namespace mezzo
